"""What a rank reports for routing. A pool counts its own requests in the same way, by rank."""

from collections import Counter
from typing import Any

from cluster.messages import Demand, RankLoad, RankRoom
from scheduler_plugin.config import SchedulerStatus
from scheduler_plugin.hints import Lane
from scheduler_plugin.shares import NO_TENANT, Account

TOKENS_PER_REQUEST = 256
"""What a request weighs beside its prompt: a guess at the tokens it has yet to generate."""

NO_DEMAND = Demand()


class Load:
    """What each owner's open requests ask for. Only a first token changes that, and no other."""

    def __init__(self) -> None:
        self.ordinary: dict[str, Demand] = {}
        self.background: dict[str, Demand] = {}
        self.requests: Counter[str] = Counter()
        self.requests_of: Counter[tuple[str, Account]] = Counter()
        self.queued: Counter[Account] = Counter()
        """The part of `Demand.tokens` that is of requests with no token yet."""

    def add(
        self, owner: str, prompt_tokens: int, account: Account = NO_TENANT, lane: Lane = Lane.NORMAL
    ) -> "LoadShare":
        return LoadShare(self, owner, prompt_tokens, account, lane)

    def report(self, room: RankRoom | None = None) -> RankLoad:
        return RankLoad(dict(self.ordinary), dict(self.background), dict(self.queued), room)


class LoadShare:
    """One request's part of a `Load`, held for the length of a `with` block."""

    def __init__(
        self, load: Load, owner: str, prompt_tokens: int, account: Account, lane: Lane
    ) -> None:
        self._load, self._owner, self._account, self._lane = load, owner, account, lane
        self._prompt_tokens = prompt_tokens
        self.is_prefilled = False

    def __enter__(self) -> "LoadShare":
        self._count_request(1)
        self._count_prompt(1)
        return self

    def note_prefilled(self) -> None:
        if not self.is_prefilled:
            self._count_prompt(-1)
        self.is_prefilled = True

    def __exit__(self, *_: object) -> None:
        self.note_prefilled()
        self._count_request(-1)

    def _count_request(self, sign: int) -> None:
        self._shift_demand(sign, Demand(TOKENS_PER_REQUEST, chains=self._lane is not Lane.PROBE))
        _shift(self._load.requests, self._owner, sign)
        _shift(self._load.requests_of, (self._owner, self._account), sign)

    def _count_prompt(self, sign: int) -> None:
        prompt, is_new = self._prompt_tokens, self._lane is Lane.NORMAL
        self._shift_demand(sign, Demand(prompt, starting=is_new, prompt_tokens=prompt))
        _shift(self._load.queued, self._account, sign * (TOKENS_PER_REQUEST + prompt))

    def _shift_demand(self, sign: int, by: Demand) -> None:
        demands = self._load.background if self._account.is_background else self._load.ordinary
        before = demands.pop(self._owner, NO_DEMAND)
        after = Demand(*[had + sign * more for had, more in zip(before, by, strict=True)])
        if after != NO_DEMAND:
            demands[self._owner] = after


def room_of(status: SchedulerStatus, usage: float, capacity: int) -> RankRoom | None:
    """A rank's room, from its last status and the share of its KV blocks that its last step used.

    Blocks count a shared prefix once, and a sliding window or a recurrent state at its real size.
    """
    if not capacity:
        return None
    held = round(usage * capacity)
    background = min(held, round(status.background_kv_usage * capacity))
    return RankRoom(status.config.max_num_seqs, capacity, held, background, status.preempted_tokens)


def _shift(counts: Counter[Any], key: Any, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
