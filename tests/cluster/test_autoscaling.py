from types import SimpleNamespace

import pytest

from cluster.autoscaling import rank_demand, replicas_for_demand


@pytest.mark.parametrize(
    ("running", "waiting", "kv_cache_usage", "ranks_wanted"),
    [(40, 9, 1.0, 5), (40, 8, 1.0, 4), (40, 0, 0.9, 4), (40, 0, 0.4, 2), (0, 0, 0.0, 1)],
)
def test_four_ranks_grow_on_a_queue_and_shrink_only_into_spare_cache(
    running, waiting, kv_cache_usage, ranks_wanted
):
    demand = rank_demand(
        running, waiting, max_num_seqs=1024, kv_cache_usage=kv_cache_usage, queue_depth=8
    )
    context = SimpleNamespace(aggregated_metrics={"demand": dict.fromkeys("abcd", demand)})
    assert replicas_for_demand(context)[0] == ranks_wanted


@pytest.mark.parametrize("ranks", [1, 4, 64])
def test_thinking_less_asks_for_one_more_though_nothing_is_queued(ranks):
    sizes = {"max_num_seqs": 64, "kv_cache_usage": 0.3, "queue_depth": 8}
    demand = rank_demand(40, 0, **sizes, is_thinking_less=True)
    context = SimpleNamespace(aggregated_metrics={"demand": dict.fromkeys(range(ranks), demand)})
    assert replicas_for_demand(context)[0] == ranks + 1
