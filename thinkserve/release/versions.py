"""The versions of Ray and vLLM whose internals thinkserve relies on."""

PINNED_VLLM = "0.35.0"
PINNED_RAY = "2.61.0"


def mismatch(package: str, installed: str) -> str:
    """What is wrong with having this version of `ray` or `vllm`. Empty if nothing is."""
    pinned = {"ray": PINNED_RAY, "vllm": PINNED_VLLM}[package]
    if installed.partition("+")[0] == pinned:
        return ""
    return (
        f"thinkserve relies on the internals of {package} {pinned}, but {installed} is installed. "
        f"Install {package}=={pinned} on every node."
    )


def require_vllm(installed: str) -> None:
    """Call this before patching vLLM."""
    if problem := mismatch("vllm", installed):
        raise RuntimeError(problem)
