"""What a rehearsal pretends, and the environment that makes a command run on it."""

import json
import os
from dataclasses import asdict, dataclass

from tests.rehearsal import gpus, models

_VARIABLE = "THINKSERVE_REHEARSAL"


@dataclass(frozen=True)
class Rehearsal:
    gpus: int = 1
    kind: str = "H100"
    deep_ep: bool = True
    traces: str | None = None
    """Traces or samples to act out. Without any, every request gets `script.MADE_UP_RUN`."""
    timing: str = "fitted"
    """`low` or `high` times a step by the model's shape, its CUDA graph and the KV cache that it
    reads, at those values of the assumed costs. `fitted` is one measured line for every model."""
    speed: float = 1
    """How many times faster than that the steps run."""
    reports: str | None = None
    """A folder in which each worker says which GPU it took."""

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[_VARIABLE]))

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
