"""The adapters that one rank holds. No request reaches the core with one that it does not."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

from cluster.stream import GenerationFailed
from deployments.controller.adapters.service import Adapter, KnownModules, Refusal
from deployments.engine.adapter_files import AdapterFiles
from deployments.engine.lora import live_adapter_of
from deployments.engine.rank_nodes import RankNodes
from scheduler_plugin.client import add_adapter

logger = logging.getLogger("ray.serve")

RETRY_S = 30
"""Each try may read all of an adapter's files."""
_GOES_WITHOUT = "This rank goes without the adapter %s. %s"


@dataclass
class _Held:
    adapter: Adapter
    request: LoRARequest
    """What the core knows it as."""
    users: int = 0


class RankAdapters:
    """Implements `AdapterRank`."""

    def __init__(
        self, client: Any, files: AdapterFiles | None = None, nodes: RankNodes | None = None
    ) -> None:
        """`client` is vLLM's core client. `nodes` are the others that hold this rank's workers."""
        self._client, self._files, self._nodes = client, files or AdapterFiles(), nodes
        self._held: dict[int, _Held] = {}
        self._failed_at: dict[int, float] = {}
        self._modules: dict[int, Adapter] = {}
        """The entries of `lora_modules`, by the ids that requests give them. They stay loaded."""
        self._differing: set[int] = set()
        """Entries that it read from other files than the deploy's first rank did."""
        self._version = 0
        self._lock = asyncio.Lock()

    @property
    def missing(self) -> frozenset[int]:
        """The ids of those that it should have, and could not load."""
        absent = self._modules.keys() - self._held.keys()
        return frozenset(self._failed_at.keys() | absent | self._differing)

    async def load_at_start(self, request: LoRARequest, known: KnownModules) -> None:
        """Load an entry of `lora_modules`. If it can be replaced, its files may be as well.

        A failure is raised only if no rank has loaded the entry, as the setting is then wrong.
        """
        if not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            await self.add(request)
            return
        id_, name = request.adapter_id, request.lora_name
        module = self._modules[id_] = Adapter(
            name=name,
            path=request.lora_path,
            is_3d_lora_weight=request.is_3d_lora_weight,
            digest=known.digests.get(name, ""),
        )
        if name not in known.hidden:
            await (self._load_if_missing if module.digest else self._load)(module, id_)

    async def module_digests(self) -> dict[str, str]:
        held = (self._held[id_].adapter for id_ in self._modules if id_ in self._held)
        return {adapter.name: adapter.digest for adapter in held}

    async def keep_modules(self, known: KnownModules) -> None:
        async with self._lock:
            for id_, module in self._modules.items():
                digest = known.digests.get(module.name, module.digest)
                module = self._modules[id_] = module.model_copy(update={"digest": digest})
                if module.name not in known.hidden:
                    await self._load_if_missing(module, id_)
                held = self._held.get(id_)
                if held and digest not in ("", held.adapter.digest) and id_ not in self._differing:
                    why = f"Another rank read other files at {module.path}. Load it in place."
                    logger.error(_GOES_WITHOUT, module.name, why)
                    self._differing.add(id_)

    async def add(self, request: LoRARequest) -> None:
        """Load an adapter straight from its path, as vLLM does for a resolver plugin.

        Each new Gateway asks for the entries of `lora_modules` in this way too.
        """
        if request.adapter_id not in self._held and request.adapter_id not in self._modules:
            await add_adapter(self._client, request)

    async def prepare_adapter(self, adapter: Adapter) -> Adapter | Refusal:
        async with self._lock:
            try:
                return await self._load(adapter)
            except Exception as error:  # vLLM's client raises no finer class.
                if (not_found := _not_found(adapter)) in str(error):
                    return Refusal(404, not_found, "NotFoundError")
                return Refusal(500, str(error), "InternalServerError")

    async def keep_adapters(self, version: int, wanted: Sequence[Adapter], only: bool) -> None:
        async with self._lock:
            if version < self._version:
                return
            self._version = version
            for adapter in wanted:
                await self._load_if_missing(adapter, adapter.id)
            if only:
                await self._free_all_but({adapter.id for adapter in wanted} | self._modules.keys())

    @asynccontextmanager
    async def using(self, request: LoRARequest) -> AsyncIterator[LoRARequest]:
        """Hold a request's adapter, and give what the core knows it as."""
        adapter = live_adapter_of(request) or self._modules.get(request.adapter_id)
        if adapter and request.adapter_id not in self._held:
            async with self._lock:  # The request is from before an unload, or a new Controller.
                await self._load_if_missing(adapter, request.adapter_id)
        if request.adapter_id in self.missing:
            raise GenerationFailed(
                f"The engine could not load the adapter `{request.lora_name}`, "
                "or not the version that this request began with."
            )
        if (held := self._held.get(request.adapter_id)) is None:
            yield request
            return
        held.users += 1
        try:
            yield held.request
        finally:
            held.users -= 1

    async def _load_if_missing(self, adapter: Adapter, id_: int) -> None:
        failed_at = self._failed_at.get(id_)
        if id_ in self._held or (failed_at and time.monotonic() < failed_at + RETRY_S):
            return
        try:
            await self._load(adapter, id_)
        except Exception as error:  # The base model and the other adapters must still be served.
            if failed_at is None:
                logger.error(_GOES_WITHOUT, adapter.name, error)
            self._failed_at[id_] = time.monotonic()

    async def _load(self, adapter: Adapter, id_: int = 0) -> Adapter:
        """Without `id_`, it gets the id of the files that are read."""
        try:
            folder = await self._files.copy_adapter(adapter)
        except FileNotFoundError:
            raise RuntimeError(_not_found(adapter)) from None
        adapter = adapter.model_copy(update={"digest": folder.name})
        id_, is_3d = id_ or adapter.id, adapter.is_3d_lora_weight
        request = LoRARequest(adapter.name, id_, str(folder), is_3d_lora_weight=is_3d)
        if (held := self._held.get(id_)) and _is_same(held.adapter, adapter):
            return adapter
        try:
            if held:
                raise RuntimeError(f"Its id is that of {held.adapter.name}. Give it another name.")
            await self._copy_to_other_nodes(adapter, folder)
            await add_adapter(self._client, request)
        except Exception as error:
            await self._release(adapter)
            if isinstance(error, EngineDeadError):
                raise
            raise RuntimeError(str(error).replace(str(folder), adapter.path)) from None
        self._held[id_] = _Held(adapter, request)
        self._failed_at.pop(id_, None)
        return adapter

    async def _copy_to_other_nodes(self, adapter: Adapter, folder: Path) -> None:
        if self._nodes:
            for node, reply in await self._nodes.call_others(AdapterFiles.copy_adapter, adapter):
                if reply != folder:
                    raise RuntimeError(f"Node {node} of the rank has no copy of it: {reply!r}")

    async def _free_all_but(self, wanted: set[int]) -> None:
        self._failed_at = {id_: at for id_, at in self._failed_at.items() if id_ in wanted}
        for id_, held in list(self._held.items()):
            if id_ not in wanted and not held.users:
                del self._held[id_]
                await self._client.remove_lora_async(id_)
                await self._release(held.adapter)

    async def _release(self, adapter: Adapter) -> None:
        if any(_is_same(each.adapter, adapter) for each in self._held.values()):
            return  # An entry of `lora_modules` was loaded again, with the same files.
        with suppress(OSError):
            await self._files.release_adapter(adapter)
        if self._nodes:
            await self._nodes.call_others(AdapterFiles.release_adapter, adapter)


def _is_same(one: Adapter, other: Adapter) -> bool:
    return (one.name, one.digest) == (other.name, other.digest)


def _not_found(adapter: Adapter) -> str:
    return LoRAAdapterNotFoundError(adapter.name, adapter.path).message
