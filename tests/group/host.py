"""Runs the driver from an ordinary process, in another one that has pretended GPUs."""

KIND = "H200"


def compare_on(hosts, setup, traces=None, timing="low", seed=0):
    """`driver.compare`, on one of `hosts`. `traces` is the path of the runs to act out."""
    return hosts.run(_compare, setup, timing, seed, kind=KIND, traces=traces and str(traces))


def capacity_on(hosts, setup, traces=None, timing="low"):
    """`capacity.measure`, likewise."""
    return hosts.run(_capacity, setup, timing, kind=KIND, traces=traces and str(traces))


def latency_on(hosts, setup, seconds, traces=None, timing="low", seed=0, counts_attention=True):
    """`latency.measure`, likewise."""
    args = setup, seconds, timing, seed, counts_attention
    return hosts.run(_latency, *args, kind=KIND, traces=traces and str(traces))


def _latency(*args):
    from tests.group.latency import measure

    return measure(*args)


def _capacity(*args):
    from tests.group.capacity import measure

    return measure(*args)


def _compare(*args):
    from tests.group.driver import compare  # Only the host may import vLLM's GPU code.

    return compare(*args)
