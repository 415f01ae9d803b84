"""The `/metrics` page, which joins the series of all Engines and Gateways."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from cluster.transport.fleet import Member

_Replica = TypeVar("_Replica")
_Replies = Mapping[_Replica, list[Metric] | BaseException]


def exposition(
    ranks: _Replies[Member],
    gateways: _Replies[str],
    shared: Iterable[Metric],
    model: str | None = None,
) -> bytes:
    """One Prometheus page: ranks' series labelled `group` and `rank`, and Gateways' `gateway`.

    Series are not summed over replicas, because the sum would fall whenever a replica ends.
    Those in `shared` belong to no replica. With `model`, other models' series are left out.
    """
    merged: dict[str, Metric] = {}
    by_rank = [(_labels_of(member), reply) for member, reply in ranks.items()]
    by_gateway = [({"gateway": name}, reply) for name, reply in gateways.items()]
    _merge(merged, "engine", "rank", by_rank)
    _merge(merged, "gateway", "Gateway", by_gateway)
    for family in merged.values() if model else ():
        family.samples = [s for s in family.samples if s.labels.get("model_name", model) == model]
    return generate_latest(_Collected([*merged.values(), *shared]))


def _labels_of(member: Member) -> dict[str, str]:
    model = {"model_name": member.model} if member.model else {}
    return {"group": member.group, "rank": str(member.rank), **member.role_field, **model}


def _merge(
    merged: dict[str, Metric],
    deployment: str,
    noun: str,
    replies: Iterable[tuple[dict[str, str], list[Metric] | BaseException]],
) -> None:
    name = f"thinkserve_{deployment}_up"
    merged[name] = up = GaugeMetricFamily(name, f"Whether the {noun} answered this scrape.")
    for replica, families in replies:
        up.add_sample(name, replica, isinstance(families, list))
        for family in families if isinstance(families, list) else ():
            if family.name not in merged:
                merged[family.name] = copy(family)
                merged[family.name].samples = []
            merged[family.name].samples += [
                sample._replace(labels=sample.labels | replica)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]


@dataclass(frozen=True)
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
