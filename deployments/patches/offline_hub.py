"""Switch a running process to the Hub client's offline mode, which is otherwise set at import.

In that mode vLLM replaces a model's name with its folder on this node. The folder would then label
the metrics, miss the compile cache, and reach Gateways on nodes that lack it. So the name stays.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants
from vllm.engine import arg_utils
from vllm.transformers_utils.repo_utils import get_model_path


def go_offline() -> None:
    constants.HF_HUB_OFFLINE = True
    arg_utils.get_model_path = _name_if_it_will_do


def back_online() -> None:
    """Undo `go_offline`. A process that its user has put offline stays so."""
    if arg_utils.get_model_path is _name_if_it_will_do:
        constants.HF_HUB_OFFLINE, arg_utils.get_model_path = False, get_model_path


@contextmanager
def undone_afterwards() -> Iterator[None]:
    before = constants.HF_HUB_OFFLINE, arg_utils.get_model_path
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, arg_utils.get_model_path = before


def _name_if_it_will_do(model: str, revision: str | None = None) -> str:
    """vLLM knows Mistral's format by a list of files, which offline only a folder can give."""
    folder = get_model_path(model, revision)
    return folder if any(Path(folder).glob("consolidated*.safetensors")) else model
