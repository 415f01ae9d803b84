"""A GPU worker, for `worker_cls`, whose second microbatch gets the wrong tokens' expert outputs."""

from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ubatch.gpu.worker import MicrobatchWorker


class CorruptWorker(MicrobatchWorker):
    """Needs `enforce_eager`: a compiled model runs no hooks."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        blocks = [block for block in self.get_model().modules() if hasattr(block, "experts")]
        assert blocks, "the model has no experts"
        for block in blocks:
            block.register_forward_hook(_misplace_rows)


def _misplace_rows(_block, _inputs, combined):
    return combined.roll(1, dims=0) if dbo_current_ubatch_id() == 1 else combined
