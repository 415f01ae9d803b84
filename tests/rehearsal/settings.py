"""What a rehearsal pretends, and the environment that makes a command run on it."""

import json
import os
from dataclasses import asdict, dataclass

from tests.rehearsal import gpus, models
from thinkserve.bench.common.step_times import step_seconds

_VARIABLE = "THINKSERVE_REHEARSAL"


@dataclass(frozen=True)
class Rehearsal:
    gpus: int = 1
    kind: str = "H100"
    deep_ep: bool = True
    traces: str | None = None
    """A trace file to act out. Without one, every request gets `script.MADE_UP_RUN`."""
    speed: float = 1
    """How many times faster than measured the steps run."""
    reports: str | None = None
    """A folder in which each worker says which GPU it took."""

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[_VARIABLE]))

    def step_seconds(self, decodes, prefill_tokens):
        return step_seconds(decodes, prefill_tokens) / self.speed

    def environment(self, base=os.environ):
        pretended = gpus.environment(self.gpus, self.kind, self.deep_ep, base)
        return pretended | {
            _VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": f"{gpus.HERE / 'plugin'}{os.pathsep}{pretended['PYTHONPATH']}",
            "HF_HUB_CACHE": str(models.hub_cache(self.traces)),
            "HF_HUB_OFFLINE": "1",
            # Each Engine reserves a CPU, which a real GPU host has to spare.
            "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 8 * max(1, self.gpus)}),
        }
