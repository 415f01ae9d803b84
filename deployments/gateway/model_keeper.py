"""Add, change and remove models on a running Gateway, so that no other model's streams notice."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from deployments.gateway.catalog import Catalog, Model, ModelApp
from deployments.gateway.spec import ModelSpec
from deployments.patches.tokenizer_caches import forget_tokenizers

logger = logging.getLogger("ray.serve")

_RETRY_S = 30
_LINK_TIMEOUT_S = 10
_IDLE_POLL_S = 1
_LONGEST_BUILD_S = 120


class ModelKeeper:
    def __init__(
        self,
        catalog: Catalog,
        connect: Callable[[ModelSpec], Model],
        start: Callable[[Model], Awaitable[ModelApp]],
        disconnect: Callable[[Model], None],
    ) -> None:
        """`start` waits for a model's first engine, and returns an app that is ready to serve."""
        self._catalog = catalog
        self._connect, self._start, self._disconnect = connect, start, disconnect
        self._starting: dict[Model, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def update(self, specs: Sequence[ModelSpec]) -> None:
        """Returns at once, as a model may take any time to load."""
        catalog, before = self._catalog, self._catalog.wanted
        catalog.wanted = {}
        for spec in specs:
            if (known := before.get(spec.name)) and known.spec == spec:
                catalog.wanted[spec.name] = before.pop(spec.name)
            else:
                self._add(spec, known)
        for model in before.values():
            self._set_aside(model)

    async def wait_for_those_that_are_up(self) -> None:
        """A new Gateway must not refuse what the one that it replaces would serve."""

        async def wait_for(model: Model) -> None:
            pool = model.ranks.decode
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINK_TIMEOUT_S):
                    await pool.fleet.wait_until(pool.fleet.is_complete)
            gives_up_at = time.monotonic() + _LONGEST_BUILD_S
            while model.can_be_built and not model.is_settled.is_set():
                if time.monotonic() > gives_up_at and not pool.can_generate:
                    return  # A model that is asleep must not keep this Gateway from the others.
                with suppress(TimeoutError):
                    await asyncio.wait_for(model.is_settled.wait(), _IDLE_POLL_S)

        await asyncio.gather(*map(wait_for, self._catalog))

    def restart(self, model: Model) -> None:
        """Build a model's app again, after a fault that would end `vllm serve`."""
        self._add(model.spec, model)
        self._retire(model)

    def _add(self, spec: ModelSpec, earlier: Model | None) -> None:
        forget_tokenizers()
        model = self._catalog.wanted[spec.name] = self._connect(spec)
        if earlier:
            model.adapters.follow(earlier.adapters.live)
        self._starting[model] = asyncio.create_task(self._keep_trying(model))

    async def _keep_trying(self, model: Model) -> None:
        while model.app is None:
            try:
                model.app, model.failure = await self._start(model), ""
            except Exception as error:  # The other models need the Gateway to stay up.
                logger.exception("This Gateway cannot serve %s.", model.name)
                model.failure = str(error) or type(error).__name__
                model.is_settled.set()
                await asyncio.sleep(_RETRY_S)
        model.is_settled.set()
        logger.info("This Gateway now serves %s.", model.name)
        if old := self._catalog.outgoing.pop(model.name, None):
            self._retire(old)

    def _set_aside(self, model: Model) -> None:
        catalog, name = self._catalog, model.name
        successor = catalog.wanted.get(name)
        if not successor or successor.spec.routing.config_hash != model.spec.routing.config_hash:
            model.engines.note_replaced()
        if successor and model.state == "ready":
            catalog.outgoing[name] = model
            return
        self._retire(model)
        if not successor and name in catalog.outgoing:
            self._retire(catalog.outgoing.pop(name))

    def _retire(self, model: Model) -> None:
        self._starting.pop(model).cancel()
        model.is_settled.set()
        if model.app is None:  # Requests may be waiting for one.
            model.engines.note_replaced()
        self._catalog.retiring.add(model)
        self._closing.add(task := asyncio.create_task(self._close_when_idle(model)))
        task.add_done_callback(self._closing.discard)

    async def _close_when_idle(self, model: Model) -> None:
        if app := model.app:
            while app.open_requests or _has_other_work(model, app):  # noqa: ASYNC110
                await asyncio.sleep(_IDLE_POLL_S)
            app.usage.flush()
            app.front_end.shutdown()
        self._catalog.retiring.remove(model)
        self._disconnect(model)
        forget_tokenizers()


def _has_other_work(model: Model, app: ModelApp) -> bool:
    """Background responses, and audits that go on after their reply."""
    front_end = app.front_end
    is_busy = model.engines.is_in_use or front_end.get_num_unfinished_requests() > 0
    return is_busy and not front_end.errored
