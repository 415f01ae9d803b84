"""The settings of the one deployment that most end-to-end tests share."""

import signal
import tempfile
from pathlib import Path

from tests.support import forks
from tests.support.models import tiny_moe
from tests.support.server import SERVE_RUN, THINKING_TEMPLATE, free_port, running

MAX_NUM_SEQS, MAX_NUM_BATCHED_TOKENS, MAX_MODEL_LEN = 32, 256, 1024
MAX_BODY_BYTES, MAX_REQUESTS = 2**20, 128
CHUNKS_PER_S = 50  # Low, so that every test with several streams also tests their merging.
SWITCHES = (
    "enable-auto-tool-choice",
    "enable-scale-out",
    "enable-server-load-tracking",
    "enable-tokenizer-info-endpoint",
)


def engine_options(folder):
    """Options that mean the same to `vllm serve`."""
    (folder / "thinking.jinja").write_text(THINKING_TEMPLATE)
    return {
        "served-model-name": "tiny",
        "max-model-len": MAX_MODEL_LEN,
        "max-num-seqs": MAX_NUM_SEQS,
        "max-num-batched-tokens": MAX_NUM_BATCHED_TOKENS,
        "chat-template": folder / "thinking.jinja",
        "reasoning-parser": "qwen3",
        "tool-call-parser": "hermes",
        "root-path": "/llm",
    }


def command(folder, port):
    """Two expert-parallel ranks of a tiny MoE, with three microbatches."""
    options = engine_options(folder) | {
        **dict.fromkeys(SWITCHES, "true"),
        "data_parallel_size": 2,
        "enable_expert_parallel": "true",
        "ubatch_size": 3,
        "dbo_decode_token_threshold": 4,
        "dbo_prefill_token_threshold": 16,
        "port": port,
    }
    return [
        *SERVE_RUN,
        "deployments:app",
        f"model={tiny_moe()}",
        f"gateway.max_body_bytes={MAX_BODY_BYTES}",
        f"gateway.max_requests={MAX_REQUESTS}",
        f"gateway.chunks_per_s={CHUNKS_PER_S}",
        *(f"engine.{name}={value}" for name, value in options.items()),
    ]


if __name__ == "__main__":
    forks.speed_up_new_processes()
    folder, port = Path(tempfile.mkdtemp()), free_port()
    with running(command(folder, port), port, folder) as server:
        print(f"export THINKSERVE_TEST_SERVER={server.url},{folder}", flush=True)
        signal.pause()
