"""What the Controller logs while the engines cannot be placed."""

from types import SimpleNamespace

from deployments.controller import deployment


async def test_enough_gpus_on_nodes_that_are_too_small_get_the_advice_to_span_them(monkeypatch):
    clusters, warnings = iter([[], [4, 4], [4, 4, 8]]), []

    def nodes():
        return [{"Alive": True, "Resources": {"GPU": gpus}} for gpus in next(clusters)]

    logger = SimpleNamespace(warning=lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(deployment, "ray", SimpleNamespace(nodes=nodes))
    monkeypatch.setattr(deployment, "logger", logger)
    monkeypatch.setattr(deployment, "_CAPACITY_PERIOD_S", 0)
    layout = deployment.EngineLayout("", gpus=8, gpus_per_replica=8, gang_size=1)
    await deployment._warn_while_short_of_gpus([layout])
    empty, too_small = warnings
    assert empty.endswith("the cluster has 0.")
    assert "largest node has 4. Set engine.nnodes" in too_small
