from vllm import AsyncEngineArgs
from vllm.config import CUDAGraphMode

from cluster import vllm_options
from ubatch.gpu.install import install


def graph_mode(model, backend):
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "all2all_backend": backend}
    args = AsyncEngineArgs.from_cli_args(vllm_options.parse(options | {"model": str(model)}))
    install(args)
    return args.compilation_config.cudagraph_mode


def test_high_throughput_turns_graphs_off_for_its_own_engine_alone(tmp_path):
    assert graph_mode(tmp_path, "deepep_high_throughput") == CUDAGraphMode.NONE
    assert graph_mode(tmp_path, "deepep_low_latency") is None
