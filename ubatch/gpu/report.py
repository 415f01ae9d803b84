"""Lets any GPU worker say how its steps split."""

from ubatch.gpu.handshake import watch_handshake


class StepReport:
    """A `--worker-extension-cls`. It changes nothing about a step of two microbatches or fewer."""

    def init_worker_extension(self) -> None:
        """vLLM calls this once the device is ready."""
        watch_handshake()

    def ubatch_steps(self) -> list[tuple[int, str, int]]:
        """(microbatches, why the step did not split or "", steps) since the worker started."""
        return watch_handshake().steps.rows()
