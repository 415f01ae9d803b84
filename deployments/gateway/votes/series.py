"""A Gateway's Prometheus series for votes. Each has no samples until a request wants a vote."""

from prometheus_client import CollectorRegistry, Counter

from cluster.messages import VoteReport


class VoteSeries:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._votes = Counter(
            "thinkserve_votes", "Choices that wanted a vote.", ["outcome"], registry=registry
        )
        self._samples = Counter(
            "thinkserve_vote_samples", "The samples of votes.", ["end"], registry=registry
        )
        self._tokens = Counter(
            "thinkserve_vote_tokens", "The tokens of votes.", ["sample"], registry=registry
        )

    def count_choices(self, outcome: str, choices: int = 1) -> None:
        self._votes.labels(outcome).inc(choices)

    def count_vote(self, report: VoteReport, has_winner: bool, tokens: int, lost: int) -> None:
        """Take a vote that has ended in any way. `lost` of its `tokens` are not the winner's."""
        agreement = "unanimous" if len(report.answers) == 1 else "split"
        self.count_choices(report.reason or (agreement if has_winner else "abandoned"))
        self._samples.labels("finished").inc(report.finished)
        self._samples.labels("aborted").inc(report.started - report.finished)
        self._tokens.labels("winner").inc(tokens - lost)
        self._tokens.labels("other").inc(lost)
