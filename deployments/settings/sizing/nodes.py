"""The cluster that `--nodes` describes."""

import re
from typing import NamedTuple, Self

GIB = 2**30
_MOST_NODES, _MOST_GPUS_ON_A_NODE = 1024, 72


class Gpu(NamedTuple):
    name: str
    capability: int
    """CUDA's compute capability, times ten."""
    mib: int
    """Its memory, as `nvidia-smi` reports it."""

    @property
    def bytes(self) -> int:
        return self.mib * 2**20


GPUS = {
    "A10": Gpu("NVIDIA A10", 86, 23028),
    "L4": Gpu("NVIDIA L4", 89, 23034),
    "A100-40GB": Gpu("NVIDIA A100-SXM4-40GB", 80, 40960),
    "L40S": Gpu("NVIDIA L40S", 89, 46068),
    "A100": Gpu("NVIDIA A100-SXM4-80GB", 80, 81920),
    "H100": Gpu("NVIDIA H100 80GB HBM3", 90, 81559),
    "H200": Gpu("NVIDIA H200", 90, 143771),
    "B200": Gpu("NVIDIA B200", 100, 183359),
}


class Nodes(NamedTuple):
    """Nodes that are all alike."""

    size: int
    gpus_each: int
    kind: str
    gpu: Gpu

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `2x8xH100`, or `8xH100` for one node. A `ValueError` names the fault."""
        plain = "".join(text.upper().replace("\N{MULTIPLICATION SIGN}", "X").split())
        if not (match := re.fullmatch(r"(?:(\d{1,9})X)?(\d{1,9})X([A-Z][\w-]*)", plain)):
            raise ValueError(
                f"expected NODESxGPUSxKIND, such as 2x8xH100 for two nodes of eight, not {text!r}"
            )
        size, gpus, kind = int(match[1] or 1), int(match[2]), match[3]
        if kind in ("A100-80GB", "H100-80GB"):
            kind = kind.removesuffix("-80GB")
        if kind not in GPUS:
            raise ValueError(f"{kind} is not a known GPU. Choose from {', '.join(GPUS)}")
        if not 1 <= size <= _MOST_NODES:
            raise ValueError(f"expected 1 to {_MOST_NODES} nodes, not {size}")
        if not 1 <= gpus <= _MOST_GPUS_ON_A_NODE:
            raise ValueError(f"expected 1 to {_MOST_GPUS_ON_A_NODE} GPUs on a node, not {gpus}")
        return cls(size, gpus, kind, GPUS[kind])

    @property
    def gpus(self) -> int:
        return self.size * self.gpus_each

    def __str__(self) -> str:
        return f"{self.size}x{self.gpus_each}x{self.kind}"
