"""A CPU worker, for `worker_cls`, whose combine goes wrong while a file says so."""

import os
from pathlib import Path

from cpu_platform.worker import TorchCpuWorker


class CorruptWorker(TorchCpuWorker):
    """$FAULT_FILE holds `none`, `always`, `decode` (only steps with no prefill), or `unsplit`."""

    corrupts = False

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.count = self.vllm_config.additional_config["ubatch_size"]
        all_to_all = self.model_runner.group.all_to_all
        start = all_to_all.start

        def start_with_fault(name, microbatch, outgoing, *rest):
            # As a stale handle would: the last microbatch's tokens get their neighbours' results.
            last_combine = (name, microbatch) == ("combine", self.count - 1)
            if last_combine and self.corrupts:
                own = all_to_all.rank
                outgoing = outgoing | {own: outgoing[own].roll(1, dims=0)}
            return start(name, microbatch, outgoing, *rest)

        all_to_all.start = start_with_fault

    def execute_model(self, scheduler_output):
        self._read_fault(decode_only=set(scheduler_output.num_scheduled_tokens.values()) == {1})
        return super().execute_model(scheduler_output)

    def execute_dummy_batch(self):
        self._read_fault(decode_only=True)
        super().execute_dummy_batch()

    def _read_fault(self, decode_only):
        fault = Path(os.environ["FAULT_FILE"]).read_text()
        self.set_ubatch_count(1 if fault == "unsplit" else self.count)
        self.corrupts = fault == "always" or (fault == "decode" and decode_only)
