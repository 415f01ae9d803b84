"""A GPU worker that can also be paused and profiled when its GPU is pretended."""

from ubatch.gpu.worker import MicrobatchWorker


class ProfiledWorker(MicrobatchWorker):
    def synchronize_device(self):
        pass

    def profile(self, *args, **kwargs):
        self.profiler_config.torch_profiler_activities = ["CPU"]
        super().profile(*args, **kwargs)
