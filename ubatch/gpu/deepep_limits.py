"""DeepEP's limits, taken from the source of its `Buffer`.

DeepEP asserts them only after the weights have loaded, so we check them first.
"""

import os
from collections.abc import Iterator, Sequence

LOW_LATENCY = "deepep_low_latency"
HIGH_THROUGHPUT = "deepep_high_throughput"
HOPPER = (9, 0)

NVLINK_BLOCK = 8
"""In each block of this many consecutive GPUs, the GPUs map each other's memory over NVLink."""
QUEUE_DEPTH_VARIABLE = "NVSHMEM_QP_DEPTH"
_DEFAULT_QUEUE_DEPTH = 1024
_HIGH_THROUGHPUT_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_TOKEN_ALIGNMENT = 4


def gpu_problems(name: str, capability: tuple[int, ...]) -> Iterator[str]:
    if capability < HOPPER:
        yield (
            f"DeepEP needs a Hopper GPU or later (compute capability 9.0), and {name} has "
            f"{capability[0]}.{capability[1]}. On this GPU, drop --all2all-backend, --ubatch-size "
            "and --enable-dbo."
        )


def size_problems(backend: str, gpus: int, experts: int = 0) -> Iterator[str]:
    """`gpus` is the data-parallel size times the tensor-parallel. `experts` is 0 if unknown."""
    fix = "Change --data-parallel-size, or drop --all2all-backend, --ubatch-size and --enable-dbo."
    if backend == HIGH_THROUGHPUT and gpus not in _HIGH_THROUGHPUT_SIZES:
        sizes = ", ".join(map(str, _HIGH_THROUGHPUT_SIZES))
        yield f"{backend} runs on {sizes} GPUs, and a group has {gpus}. {fix}"
    elif gpus not in (2, 4) and gpus % NVLINK_BLOCK:
        yield f"{backend} runs on 2, 4 or a multiple of 8 GPUs, and a group has {gpus}. {fix}"
    elif experts % gpus:
        yield f"{backend} cannot share {experts} experts equally among {gpus} GPUs. {fix}"


def budget_problems(gpus: int, budget: int, added_for_probes: int = 0) -> Iterator[str]:
    """The low-latency backend sizes its buffers by the token budget. Call this on the GPU host."""
    given = f"max_num_batched_tokens={budget - added_for_probes}"
    text = os.environ.get(QUEUE_DEPTH_VARIABLE, str(_DEFAULT_QUEUE_DEPTH))
    if not text.isdecimal():
        yield f"{QUEUE_DEPTH_VARIABLE}={text!r} is not a number. Change it, or unset it."
    elif (depth := int(text)) < queue_depth_for(budget):
        most = (depth // 2 - 1 - added_for_probes) // _TOKEN_ALIGNMENT * _TOKEN_ALIGNMENT
        yield (
            f"{given} overflows the queues of {LOW_LATENCY}, whose {QUEUE_DEPTH_VARIABLE} is "
            f"{depth}. Set --max-num-batched-tokens to {most} or less, or export "
            f"{QUEUE_DEPTH_VARIABLE}={queue_depth_for(budget)} on every GPU node."
        )
    if gpus * budget % _TOKEN_ALIGNMENT:
        yield f"{given} does not suit {LOW_LATENCY}. Make it a multiple of {_TOKEN_ALIGNMENT}."


def queue_depth_for(budget: int) -> int:
    """The least power of two that is at least 2 * (budget + 1)."""
    return 1 << (2 * budget + 1).bit_length()


def placement_problems(node_of_each_gpu: Sequence[str]) -> Iterator[str]:
    """Check that no NVLink block spans nodes. The GPUs are given in the order of their ranks."""
    for first in range(0, len(node_of_each_gpu), NVLINK_BLOCK):
        block = node_of_each_gpu[first : first + NVLINK_BLOCK]
        if len(set(block)) > 1:
            yield (
                f"DeepEP needs GPUs {first} to {first + len(block) - 1} of a group on one node, "
                f"and Ray placed them on {len(set(block))}. Use nodes with {len(block)} free GPUs "
                "each, or drop --all2all-backend, --ubatch-size and --enable-dbo."
            )
