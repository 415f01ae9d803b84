"""The versioned settings that every replica of a live resource should run with."""

import logging
from collections.abc import Container
from dataclasses import replace
from typing import Generic

from pydantic import BaseModel

from cluster.messages import OPERATOR, START, Config, Versioned

logger = logging.getLogger("ray.serve")


class StaleVersion(Exception):
    pass


class DesiredConfig(Generic[Config]):
    """Override `check` to refuse settings that are valid alone, but not on these replicas."""

    def __init__(self, resource: str, start: Config) -> None:
        self.start = start
        self.current = Versioned(0, start, START)
        self._resource = resource
        self._changed_here = False

    def check(self, config: Config) -> None:
        """Raise `ReconfigureError` unless the replicas can run with `config`."""

    def change(
        self, change: BaseModel, if_version: Container[int] | None = None, author: str = OPERATOR
    ) -> None:
        """Apply the fields that `change` sets.

        Raises `StaleVersion` or `ReconfigureError`, and then changes nothing.
        """
        self._check_version(if_version)
        values = {name: value for name, value in change if value is not None}
        self._advance(self.current.config.model_copy(update=values), author)

    def reset(self, if_version: Container[int] | None = None, author: str = OPERATOR) -> None:
        """As `change`, back to the starting values."""
        self._check_version(if_version)
        self._advance(self.start, author)

    def learn(self, applied: Versioned[Config]) -> None:
        """A replica may hold a version that an earlier Controller issued."""
        if applied.version <= self.current.version:
            return
        if self._changed_here:
            # The replica's version has a higher number but is older, so ours is renumbered.
            self.current = replace(self.current, version=applied.version + 1)
        else:
            logger.info(
                "Recovered %s version %d: %s", self._resource, applied.version, applied.config
            )
            self.current = applied

    def _check_version(self, if_version: Container[int] | None) -> None:
        if if_version is not None and self.current.version not in if_version:
            raise StaleVersion(
                f"If-Match does not name the current version, {self.current.version}."
            )

    def _advance(self, config: Config, author: str) -> None:
        self.check(config)
        old, version = self.current.config, self.current.version + 1
        changes = ", ".join(
            f"{name} {getattr(old, name)!r} -> {value!r}"
            for name, value in config
            if value != getattr(old, name)
        )
        logger.info(
            "%s version %d: %s (by %s)",
            *(self._resource.capitalize(), version, changes or "no value changed", author),
        )
        self.current = Versioned(version, config, author)
        self._changed_here = True
