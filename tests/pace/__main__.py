"""Stream chats with the reasoning parser and the loop on from a rehearsed server."""

import argparse
import tempfile
from pathlib import Path

from rich.console import Console

from deployments.local.loopback import stay_on_this_machine
from tests.pace.load import CASES, PARTS, measure, write_traces
from tests.rehearsal.models import R1_7B
from tests.rehearsal.server import serving
from tests.rehearsal.settings import Rehearsal
from thinkserve.reporting import table

parser = argparse.ArgumentParser(prog="python -m tests.pace", description=__doc__)
parser.add_argument("--speed", type=float, default=4, help="Of steps, against the measured ones.")
parser.add_argument("--only", default="", help="Run only the cases whose name holds this text.")
args = parser.parse_args()
stay_on_this_machine()

folder = Path(tempfile.mkdtemp(prefix="pace-"))
rehearsal = Rehearsal(traces=str(write_traces(folder)), speed=args.speed)
words = [R1_7B, "--enable-adaptive-compute", "--max-num-seqs", 512]
rows = table("case", "tokens/s", "probes", *PARTS, "Gateway busy", title="CPU time, µs a token")
with serving(rehearsal, words, folder) as server:
    measure(server, CASES["warm-up"])
    for name, case in CASES.items():
        if args.only in name and name != "warm-up":
            found = measure(server, case)
            costs = (f"{found.us_per_token[part]:.0f}" for part in PARTS)
            busy = found.us_per_token["Gateway"] * found.tokens_per_s / 1e6
            rows.add_row(
                name, f"{found.tokens_per_s:,.0f}", f"{found.probes:.0f}", *costs, f"{busy:.0%}"
            )
Console(width=120).print(rows)
