"""All the groups of one server in one process, behind the real routing, with no links."""

import asyncio
from collections import Counter

from cluster.routing.load import Load, room_of
from cluster.routing.pool import EnginePool
from cluster.routing.remote_prefill import RemotePrefill
from cluster.transport.fleet import Fleet, Member
from scheduler_plugin.client import release_prefill
from tests.group.lockstep import LockstepGroup

_REPORT_EVERY_S = 0.1


class _LinkedRank:
    """What an Engine does for routing, and at once a pool's link to it."""

    def __init__(self, core, prefill):
        self.notice = None
        self.prefill, self.scheduler = prefill, core.client.scheduler
        self.kv_tokens = core.client.vllm_config.cache_config.kv_cache_size_tokens
        self._core, self._load, self._calls = core, Load(), set()

    def report(self):
        usage = self.scheduler.kv_cache_manager.usage
        room = room_of(self.scheduler.live_status(), usage, self.kv_tokens)
        self.notice = self._load.report(room)

    async def stream(self, method, request, pool, deliver):
        def receive(delta):
            share.note_prefilled()
            deliver(delta)

        added = self._load.add(pool, request.new_prompt_tokens, request.account, request.lane)
        with added as share:
            await (self.prefill or self._core).generate(request, receive)

    def tell(self, method, request_id):
        assert method.__name__ == "release_prefill"
        self._calls.add(call := asyncio.create_task(release_prefill(self._core.client, request_id)))
        call.add_done_callback(self._calls.discard)


class Deployment:
    """The groups of one role. `speeds_of` gives a config's step timer and its KV bandwidth."""

    def __init__(self, spec, config, script, speeds_of, with_prefill=lambda core: None):
        speeds = speeds_of(config)
        self.groups, self.ranks, self._members = [], {}, []
        for number in range(spec.groups):
            name = f"{spec.role}-{number}-"
            self.groups.append(group := LockstepGroup(config, script, *speeds, name))
            for index, (engine, core) in enumerate(group.cores.items()):
                self.ranks[engine] = _LinkedRank(core, with_prefill(core))
                self._members.append(Member(engine, None, name, index, spec.group_size))

    def pool(self):
        fleet = Fleet()
        fleet.listed = {each.id: each for each in self._members}
        fleet.linked = {each.id: (each, self.ranks[each.id]) for each in self._members}
        return EnginePool(fleet)

    @property
    def steps(self):
        return sum((group.steps for group in self.groups), Counter())

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            for group in self.groups:
                tasks.create_task(group.run(lambda: None))
            while True:
                for rank in self.ranks.values():
                    rank.report()
                await asyncio.sleep(_REPORT_EVERY_S)


class Layout:
    """`configs` holds a rank's config for each role of `plan`. The rest is as for `Deployment`."""

    def __init__(self, plan, configs, *engines):
        def with_prefill(core):
            min_tokens = plan.settings.prefill.min_tokens
            return self.prefill and RemotePrefill(core, self.prefill.pool(), min_tokens)

        self.prefill = plan.prefill and Deployment(plan.prefill.spec, configs["prefill"], *engines)
        self.decode = Deployment(plan.spec, configs[plan.spec.role], *engines, with_prefill)

    @property
    def prefills(self):
        """As `thinkserve_prefills_total`."""
        ranks = self.decode.ranks.values()
        return sum((rank.prefill.counts for rank in ranks if rank.prefill), Counter())

    async def run(self):
        """Step until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for deployment in filter(None, (self.decode, self.prefill)):
                tasks.create_task(deployment.run())
