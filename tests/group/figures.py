"""What the driver measures. Times are those of its virtual clock."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figures:
    steps: dict[tuple[str, int], int]
    """By CUDA graph (`full`, `piecewise` or `none`) and number of microbatches."""
    seconds: float
    finished: int
    generated: int
    """The tokens that clients received."""
    computed: int
    """The tokens that the engines computed, for any reason."""
    probes: int
    no_room: int
    """The probes that were refused for that reason."""
    not_cached: int
    probe_prefill: int
    """The prompt tokens computed for probes, and for the answers after exits."""
    probe_decode: int
    preemptions: int
    """Of clients' streams. A preempted probe does not count."""
    recomputed: int
    """The tokens that those streams computed again."""
    kv_usage: float
    """The mean share of the KV cache in use, until a client finds no more requests to send."""
    first_token_s: float
    """The median."""
    first_token_p95_s: float
    median_pause_s: float
    """The median stream's longest wait between two tokens."""
    longest_pause_s: float

    @property
    def full_graph_share(self):
        full = sum(count for (graph, _), count in self.steps.items() if graph == "full")
        return full / sum(self.steps.values())

    @property
    def probe_cost(self):
        """The tokens computed for probes, for each one generated."""
        return (self.probe_prefill + self.probe_decode) / self.generated


@dataclass(frozen=True)
class Comparison:
    """With early exit off and on. The savings hold only if every request ran to its end."""

    off: Figures
    on: Figures

    @property
    def tokens_saved(self):
        return 1 - self.on.generated / self.off.generated

    @property
    def compute_saved(self):
        return 1 - self.on.computed / self.off.computed


@dataclass(frozen=True)
class Latencies:
    """Of one layout under a steady load."""

    gap_s: float
    """The median time between two tokens of a stream."""
    gap_p99_s: float
    gap_p999_s: float
    longest_gap_s: float
    short_first_token_s: float | None
    """The median."""
    long_first_token_s: float | None
    short_prompts: int
    long_prompts: int
    prefills: dict[str, int]
    """By where they ran, if there are prefill groups."""
    full_graph_share: float
    """Of the steps of the groups that decode."""
    tokens_per_s: float
    preemptions: int
    kv_tokens: int
    """What the ranks that decode have room for."""
