"""Pretended GPUs: two small libraries that make Ray and vLLM believe in a driver."""

import getpass
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from deployments.settings.sizing.nodes import GPUS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

_CUDA_ERROR_NO_DEVICE = 100


def environment(count, kind="H100", deep_ep=True, base=os.environ):
    """`base`, changed so that a new process sees `count` GPUs and can import the tests."""
    gpu = GPUS[kind]
    imports = [ROOT, HERE / "with_deep_ep"] if deep_ep else [ROOT]
    return {name: value for name, value in base.items() if name != "CUDA_VISIBLE_DEVICES"} | {
        "LD_LIBRARY_PATH": _before(base.get("LD_LIBRARY_PATH"), _driver()),
        "PYTHONPATH": _before(base.get("PYTHONPATH"), *imports),
        "PRETEND_GPU_COUNT": str(count),
        "PRETEND_GPU_NAME": gpu.name,
        "PRETEND_GPU_CAPABILITY": str(gpu.capability),
        "PRETEND_GPU_MIB": str(gpu.mib),
    }


def cache_folder(name, recipe):
    """Where to keep what is built from `recipe`, from one test run to the next."""
    root = Path(tempfile.gettempdir()) / f"thinkserve-rehearsal-{getpass.getuser()}"
    root.mkdir(exist_ok=True)
    return root / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


def _before(path, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), path]))


@cache
def _driver():
    sources = {"libnvidia-ml.so.1": (HERE / "nvml.c").read_text(), "libcuda.so.1": _libcuda()}
    folder = cache_folder("driver", repr(sources))
    folder.mkdir(exist_ok=True)
    for library, source in sources.items():
        if not (folder / library).exists():
            draft = folder / f"{library}.{os.getpid()}"
            command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", draft]
            subprocess.run(command, input=source, text=True, check=True)
            draft.rename(folder / library)
    return folder


def _libcuda():
    """vLLM's kernels load only if the driver's functions exist. Each of these fails if called."""
    vllm = Path(importlib.util.find_spec("vllm").origin).parent
    libraries = sorted([*vllm.rglob("*.so"), *vllm.parent.glob("nixl_ep*/*.so")])
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = {word for word in symbols.split() if word[:2] == "cu" and word[2:3].isupper()}
    functions = sorted(names | {"cuInit"})
    return "".join(f"int {name}() {{ return {_CUDA_ERROR_NO_DEVICE}; }}\n" for name in functions)
