"""Start the server. Any option of `vllm serve` may be given too: see `vllm serve --help=all`."""

import argparse
import signal
from typing import Any

from deployments.settings import SettingsError, declared_fields
from thinkserve.errors import UserError


def flag_for(setting: str) -> str:
    if setting == "adaptive_compute.enabled":
        return "--enable-adaptive-compute"
    return "--" + setting.replace(".", "-").replace("_", "-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL] [options] [vllm serve options]"
    for name, field in declared_fields():
        if name == "model":  # It is the bare word among vLLM's options.
            continue
        meaning = " ".join(field.description.split()).replace("%", "%%")
        how: dict[str, Any] = {"action": "store_true"}
        if field.annotation is not bool:
            how = {"metavar": name.rpartition(".")[2].upper()}
            meaning += "" if field.default is None else f" Default: {field.default}."
        parser.add_argument(
            flag_for(name), dest=name, default=argparse.SUPPRESS, help=meaning, **how
        )


def run(args: argparse.Namespace) -> int:
    from ray import serve

    from deployments.builder import build

    try:
        application = build(settings_from(args), owns_serve=True)
    except SettingsError as error:
        raise UserError(str(error)) from None
    try:
        serve.start()
        # Only now: Ray installs a handler of its own when it starts.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        serve.run(application, blocking=True)
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:
        raise UserError(str(error)) from None
    finally:
        serve.shutdown()
    return 0


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    from cluster.vllm_options import from_command_line

    try:
        engine = from_command_line(args.vllm_words)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    ours = {name: getattr(args, name) for name, _ in declared_fields() if hasattr(args, name)}
    return {**ours, "engine": engine}
