"""Notice when many requests in a row are probed and none settles, and name the likely cause."""

from collections import Counter

from cluster.messages import LoopOptions, LoopReport

PATIENCE = 50
"""Requests. Where the loop works, over half of them settle."""

_FAILED = "The probes fail or time out: see adaptive_compute.probe_timeout_s."
_TOO_LATE = "The thinking ends before the probes return. Raise cluster.probe_slots."
_NO_ANSWER = "The probes find no short answer. That is expected for open-ended requests."
_THINKS_ON = "After a probe's answer, the model goes on thinking, so its preset does not count it."
_UNSURE = "The model is never sure enough. Calibrate the threshold with `thinkserve bench replay`."


class Diagnosis:
    def __init__(self) -> None:
        self._causes: Counter[str] = Counter()

    def record(self, options: LoopOptions, report: LoopReport) -> str | None:
        """Take a finished request. Returns a warning, once for each run of fruitless requests."""
        if report.reason == "settled":
            self._causes.clear()
        elif report.probes:
            self._causes[_cause(options, report)] += 1
            if self._causes.total() == PATIENCE:
                ((cause, _),) = self._causes.most_common(1)
                return f"The last {PATIENCE} requests were probed, and none settled. {cause}"
        return None


def _cause(options: LoopOptions, report: LoopReport) -> str:
    if report.last_probe is None:
        return _TOO_LATE
    if report.last_probe.failed:
        return _FAILED
    if not report.last_probe.answer:
        return _NO_ANSWER
    if options.must_close_thinking and not report.last_probe.closed_thinking:
        return _THINKS_ON
    return _UNSURE
