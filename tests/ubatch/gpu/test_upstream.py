"""What we assume of the parts of vLLM that no CPU can run. These fail when it moves."""

import ast
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

VLLM = Path(distribution("vllm").locate_file("vllm"))
RUNNER = "v1/worker/gpu/model_runner.py"


@cache
def functions(path):
    nodes = ast.walk(ast.parse((VLLM / path).read_text()))
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize(
    ("path", "function", "fragment"),
    [
        (RUNNER, "execute_model", "= dispatch_cg_and_sync_dp(self.cudagraph_manager, num_reqs,"),
        (RUNNER, "execute_model", "self.ubatch_runner is not None and (not skip_attn_for_dummy"),
        (RUNNER, "execute_model", "self.ubatch_runner.run(self.model, model_inputs, ubatch_state)"),
        (RUNNER, "profile_run", "self._dummy_run(self.max_num_tokens, skip_attn=True,"),
        (RUNNER, "capture_model", "lock_workspace()"),
        (RUNNER, "initialize_kv_cache", "ubatch_runner=self.ubatch_runner"),
        (
            RUNNER,
            "initialize_kv_cache",
            "maybe_build_ubatch_runner(self.vllm_config, self.device, self.model_state, "
            "self.attn_groups, self.kv_cache_config, self.max_num_reqs)",
        ),
        ("v1/worker/gpu_worker.py", "init_device", "self._init_workspace_and_model_runner()"),
        ("v1/worker/gpu_worker.py", "load_model", "self.model_runner.load_model("),
        ("v1/worker/gpu_worker.py", "determine_available_memory", "self.model_runner.profile_run("),
        (
            "v1/worker/gpu/cudagraph_utils.py",
            "create_forward_fn",
            "begin_capturable_run(model, model_inputs, ubatch_state, for_capture=True)",
        ),
    ],
)
def test_vllm_still_calls_what_we_extend(path, function, fragment):
    assert fragment in ast.unparse(functions(path)[function])


def test_we_have_read_everything_that_keeps_state_by_microbatch():
    sources = (path for path in VLLM.rglob("*.py") if b"dbo_current_ubatch_id" in path.read_bytes())
    assert {"/".join(path.parts[-2:]) for path in sources} == {
        # We widen these.
        "prepare_finalize/deepep_ht.py",
        "prepare_finalize/deepep_ll.py",
        "runner/shared_experts.py",
        "worker/workspace.py",
        # vLLM sizes these by the microbatch count.
        "amd/mega_moe.py",
        "amd/model.py",
        "device_communicators/cuda_communicator.py",
        "eplb/eplb_state.py",
        "fused_moe/prepare_megamoe.py",
        "nvidia/model.py",
        "ops/dcp.py",
        "ops/shardq.py",
        "router/base_router.py",
        "worker/ubatching.py",
        # These have two slots. We refuse the backends, and vLLM refuses that hybrid model.
        "prepare_finalize/deepep_v2.py",
        "prepare_finalize/mooncake_ep.py",
        "prepare_finalize/nixl_ep.py",
        "moe/runner.py",
    }
