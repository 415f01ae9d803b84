"""Finding a split's files in a Hugging Face data set, on the Hub or in a local copy."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from thinkserve.errors import UserError

_FORMATS = (".jsonl", ".jsonl.gz", ".parquet")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_data_set(source: str) -> bool:
    """Whether `source` is a folder or a Hub name. A mistyped file name is neither."""
    if Path(source).exists():
        return Path(source).is_dir()
    return bool(_HUB_NAME.fullmatch(source)) and not source.endswith((*_FORMATS, ".json", ".csv"))


def data_files(source: str, split: str, subset: str | None) -> list[Path]:
    if (folder := Path(source)).is_dir():
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return [folder / name for name in _choose(source, names, split, subset)]

    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        names = _choose(source, list_repo_files(source, repo_type="dataset"), split, subset)
        return [Path(hf_hub_download(source, name, repo_type="dataset")) for name in names]
    except UserError:
        raise
    except Exception as error:  # The Hub's client raises its own errors and its transport's.
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{source} is not a file, and the Hub did not supply it: {reason}"
        ) from None


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise UserError(f"{path} is Parquet: pip install 'thinkserve[datasets]'") from None
    try:
        return enumerate(parquet.read_table(path).to_pylist(), start=1)
    except (OSError, ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _choose(source: str, names: Iterable[str], split: str, subset: str | None) -> list[str]:
    """Pick a split's files by name, such as `test.jsonl` or `main/test-00000-of-00001.parquet`."""
    data = sorted(name for name in names if name.endswith(_FORMATS))
    has_split = re.compile(rf"(^|[/_.-]){re.escape(split)}[/_.-]")
    chosen = [name for name in data if has_split.search(name)]
    if subset:
        chosen = [name for name in chosen if subset in PurePosixPath(name).parent.parts]
    if not chosen:
        wanted = f"--split {split}" + (f" --subset {subset}" if subset else "")
        found = ", ".join(data[:8]) or "no JSON Lines or Parquet files"
        raise UserError(f"{source} has no file for {wanted}; it holds {found}")
    folders = sorted({str(PurePosixPath(name).parent) for name in chosen})
    if len(folders) > 1:
        raise UserError(f"{source} has several subsets: give --subset, one of {', '.join(folders)}")
    # Some data sets hold the same rows in two formats.
    return [name for name in chosen if not name.endswith(".parquet")] or chosen
