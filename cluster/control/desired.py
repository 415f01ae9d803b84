"""The versioned scheduler settings that every engine core should run with."""

import logging
from collections.abc import Container
from dataclasses import dataclass

from scheduler_plugin.config import (
    LiveConfig,
    ReconfigureError,
    SchedulerReconfigure,
    SchedulerStatus,
)

logger = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Versioned:
    version: int
    config: LiveConfig


class StaleVersion(Exception):
    pass


class DesiredState:
    def __init__(self, start: SchedulerReconfigure, engine: SchedulerStatus) -> None:
        self._start_values = start
        self._changed_here = False
        self.current = Versioned(0, engine.boot)
        self.admit(engine)

    def admit(self, engine: SchedulerStatus) -> None:
        """Take the limits of the newest engine. After a redeploy they may differ."""
        start = engine.boot.merged(self._start_values)
        engine.limits.check(start)
        self.limits, self.start = engine.limits, start
        if self.current.version == 0:
            self.current = Versioned(0, start)
        try:
            self.limits.check(self.current.config)
        except ReconfigureError as error:
            logger.warning("Resetting the scheduler, as a new engine refuses %s.", error)
            self._advance(start)

    def observe(self, engine: SchedulerStatus) -> None:
        """Learn of a version that an earlier Controller issued."""
        if engine.version <= self.current.version:
            return
        if self._changed_here:
            # That version is higher but older: ours must outrank it.
            self.current = Versioned(engine.version + 1, self.current.config)
        else:
            logger.info("Recovered scheduler version %d: %s", engine.version, engine.config)
            self.current = Versioned(engine.version, engine.config)

    def change(
        self, change: SchedulerReconfigure | LiveConfig, if_version: Container[int] | None = None
    ) -> None:
        """Raises `StaleVersion` or `ReconfigureError`, and then changes nothing."""
        if if_version is not None and self.current.version not in if_version:
            raise StaleVersion(
                f"If-Match does not name the current version, {self.current.version}."
            )
        config = self.current.config.merged(change)
        self.limits.check(config)
        self._advance(config)

    def is_applied(self, engine: SchedulerStatus) -> bool:
        return Versioned(engine.version, engine.config) == self.current

    def _advance(self, config: LiveConfig) -> None:
        old, version = self.current.config, self.current.version + 1
        changes = [
            f"{name} {getattr(old, name)!r} -> {value!r}"
            for name, value in config
            if value != getattr(old, name)
        ]
        logger.info("Scheduler version %d: %s", version, ", ".join(changes) or "no value changed")
        self.current = Versioned(version, config)
        self._changed_here = True
