"""What only an engine can say, stored for as long as its model sleeps."""

from deployments.controller.records import Records


class Kept:
    """One record, which holds only for engines with `config_hash`. That covers our code too."""

    def __init__(self, records: Records, name: str, config_hash: str) -> None:
        self.value: bytes | None = None
        self._records, self._name, self._prefix = records, name, f"{config_hash}:".encode()

    async def load(self) -> None:
        record = await self._records.load(self._name)
        if record and record.startswith(self._prefix):
            self.value = record.removeprefix(self._prefix)

    async def save(self, value: bytes) -> None:
        if value != self.value:
            await self._records.save(self._name, self._prefix + value)
            self.value = value
