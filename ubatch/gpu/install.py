"""Choose the worker for a GPU engine."""

from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.utils.import_utils import resolve_obj_by_qualname

from ubatch.config import Microbatching
from ubatch.gpu.config import check_options, uses_deep_ep
from ubatch.gpu.deepep_limits import HIGH_THROUGHPUT

logger = init_logger(f"vllm.{__name__}")

STOCK_WORKERS = ("auto", "vllm.v1.worker.gpu_worker.Worker")
WORKER = "ubatch.gpu.worker.MicrobatchWorker"
STEP_REPORT = "ubatch.gpu.report.StepReport"


def install(engine_args: EngineArgs) -> None:
    """Adjust `engine_args` for its microbatch count, and have its workers answer `ubatch_steps`.

    Call this before `create_engine_config`. Raises a ValueError that gives the fix.
    """
    check_options(vars(engine_args))
    count = Microbatching.from_options(vars(engine_args)).count
    if count == 2:
        engine_args.enable_dbo, engine_args.ubatch_size = True, 0
    if count > 2:
        _choose_our_worker(engine_args, count)
    else:
        _add_step_report(engine_args)
    if uses_deep_ep(engine_args) and engine_args.all2all_backend == HIGH_THROUGHPUT:
        # This backend makes the CPU wait for the GPU in each dispatch, so capturing a CUDA graph
        # would fail. vLLM turns graphs off only for the models that it compiles, and it does not
        # compile DeepSeek-V3.2.
        engine_args.compilation_config.cudagraph_mode = CUDAGraphMode.NONE


def _choose_our_worker(engine_args: EngineArgs, count: int) -> None:
    if engine_args.worker_cls in STOCK_WORKERS:
        engine_args.worker_cls = WORKER
    elif not _inherits(engine_args.worker_cls, WORKER):
        raise ValueError(
            f"worker_cls={engine_args.worker_cls} cannot run {count} microbatches. "
            f"Derive it from {WORKER}, or use two microbatches (--enable-dbo)."
        )


def _add_step_report(engine_args: EngineArgs) -> None:
    worker, extension = engine_args.worker_cls, engine_args.worker_extension_cls
    if _inherits(worker, WORKER) or _inherits(extension, STEP_REPORT):
        return
    if not extension:
        engine_args.worker_extension_cls = STEP_REPORT
    elif worker in STOCK_WORKERS:
        # vLLM takes one extension. With two microbatches or fewer, our worker adds only the report.
        engine_args.worker_cls = WORKER
    else:
        logger.warning(
            "Steps will not be counted by microbatches. Derive %s from %s.", extension, STEP_REPORT
        )


def _inherits(name: str, base: str) -> bool:
    if not name or name in STOCK_WORKERS:
        return False
    try:
        cls = resolve_obj_by_qualname(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"The worker class {name} does not import: {error}") from error
    return issubclass(cls, resolve_obj_by_qualname(base))
