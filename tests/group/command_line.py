"""What the commands that simulate a group have in common."""

import os
from pathlib import Path

from deployments.local.loopback import stay_on_this_machine
from tests.support.data import DATA


def parse_with_traces(parser):
    default = DATA / "traces/qwen3-8b.jsonl.gz"
    parser.add_argument("--traces", type=Path, default=default, help="Runs to act out.")
    args = parser.parse_args()
    if not args.traces.is_file():
        parser.error(f"--traces: there is no file {args.traces}")
    return args


def prepare_environment():
    stay_on_this_machine()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
