"""Run a command on pretended GPUs: `python -m tests.rehearsal --gpus 2 -- thinkserve serve`."""

import argparse
import os

from deployments.local.loopback import stay_on_this_machine
from deployments.settings.sizing.nodes import GPUS
from tests.rehearsal.settings import Rehearsal

parser = argparse.ArgumentParser(prog="python -m tests.rehearsal", description=__doc__)
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("--kind", choices=GPUS, default="H100")
parser.add_argument("--deep-ep", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--traces", type=os.path.abspath, help="Traces or samples to act out.")
parser.add_argument(
    "--timing",
    choices=("fitted", "low", "high"),
    default="fitted",
    help="low and high time a step by the model, its CUDA graph and the KV cache that it reads.",
)
parser.add_argument("--speed", type=float, default=1, help="How many times faster steps run.")
parser.add_argument("command", nargs="+")
options = vars(parser.parse_args())
command = options.pop("command")

stay_on_this_machine()
os.execvpe(command[0], command, Rehearsal(**options).environment())
