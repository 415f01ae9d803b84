"""The worker: one rank's model, and the methods that `collective_rpc` reaches."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  # stubs out streams; must come first

import os

import psutil
import torch
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import available_cpu_count, set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from cpu_platform.defaults import RANKS_KEY
from cpu_platform.kernels.warm_up import compile_kernels
from cpu_platform.norm import prefer_our_norm
from cpu_platform.patches.compiled_ops import install_ops
from cpu_platform.runner import TorchCpuRunner
from ubatch.cpu.timeline import Span

HIDDEN_SIZE_PER_THREAD = 128
"""Limits the threads of a narrow model, whose ops take less time than waking more threads."""


class TorchCpuWorker(Worker):
    """Based on the GPU worker: vLLM's CPU worker needs compiled ops and a NUMA node per rank."""

    def init_device(self) -> None:
        install_ops()
        prefer_our_norm()
        # vLLM compiles a few helpers on first use, which needs a C++ compiler and stalls a step.
        torch.compiler.set_stance("force_eager")
        self._threads = self._choose_thread_count()
        torch.set_num_threads(self._threads)
        self.device = torch.device("cpu")
        self.parallel_config.disable_custom_all_reduce = True
        if self.parallel_config.nnodes > 1:
            # vLLM counts these to tell which workers share a node, and so can share memory.
            set_assigned_physical_gpu_ids(list(range(self.parallel_config.local_world_size)))
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = TorchCpuRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        wanted, free = self.cache_config.kv_cache_memory_bytes, psutil.virtual_memory().available
        if wanted > free:
            raise ValueError(
                f"The KV cache needs {format_gib(wanted)} GiB, and {format_gib(free)} GiB is free. "
                "Lower kv_cache_memory_bytes or max_model_len."
            )
        return wanted

    def compile_or_warm_up_model(self) -> CompilationTimes:
        compile_kernels()
        torch.set_num_threads(self._threads)  # again: vLLM and numba both change it
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    @torch.inference_mode()
    def execute_dummy_batch(self) -> None:
        self.model_runner.group.idle_step()

    def ubatch_steps(self) -> list[tuple[int, str, int]]:
        """(microbatches, why the step did not split or "", steps), since the start."""
        return self.model_runner.group.steps.rows()

    def graph_steps(self) -> dict[str, int]:
        """The same steps by their CUDA graph, which on a CPU is always `none`."""
        return self.model_runner.group.steps.by_graph()

    def set_ubatch_count(self, count: int) -> None:
        """Use `count` microbatches from now on. While the ranks differ, the lowest count holds."""
        self.model_runner.group.set_count(count)

    def simulate_link(self, bytes_per_second: float | None) -> None:
        """Delay what this rank sends as a link of that bandwidth would. None stops it."""
        self.model_runner.group.all_to_all.link.simulate(bytes_per_second)

    def start_timeline(self) -> None:
        self.model_runner.group.timeline.start()

    def stop_timeline(self) -> list[Span]:
        """The spans since `start_timeline`."""
        return self.model_runner.group.timeline.stop()

    def _choose_thread_count(self) -> int:
        if "OMP_NUM_THREADS" in os.environ:
            return torch.get_num_threads()
        share = available_cpu_count() // self.vllm_config.additional_config[RANKS_KEY]
        useful = self.model_config.get_hidden_size() // HIDDEN_SIZE_PER_THREAD
        return max(1, min(share, useful))
