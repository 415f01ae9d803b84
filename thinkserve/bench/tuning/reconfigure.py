"""What a live scheduler change costs: how soon it applies, and how it compares with a restart."""

import argparse
import sys
from collections.abc import Sequence

from thinkserve.bench.tuning import landing, restarts
from thinkserve.errors import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m thinkserve.bench.tuning.reconfigure", description=__doc__
    )
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")
    for name, module in (("landing", landing), ("restarts", restarts)):
        summary = str(module.__doc__).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return run_command(parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
