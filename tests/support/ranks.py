"""Real vLLM engines, with no Ray or HTTP, whose steps a test can control."""

import asyncio
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.support.server import free_port

TIMEOUT = 300
_seeds = itertools.count()


def new_prompt(length: int) -> list[int]:
    """Token ids that no earlier prompt began with, so that nothing of them is cached."""
    return random.Random(next(_seeds)).choices(range(256), k=length)


def greedy(max_tokens: int, **options):
    from vllm import SamplingParams

    defaults = {"temperature": 0, "logprobs": 3, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **defaults | options)


class Ranks:
    """One engine, or the ranks of one group, each with its own front end as under Ray."""

    def __init__(self, model: str, size: int = 1, **options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        self.model = model
        executor = "uni" if options.get("tensor_parallel_size", 1) == 1 else None
        options = {"model": model, "distributed_executor_backend": executor} | options
        group = {
            "data_parallel_size": size,
            "data_parallel_address": "127.0.0.1",
            "data_parallel_rpc_port": free_port(),
        }
        places = [group | {"data_parallel_rank": r} for r in range(size)] if size > 1 else [{}]
        configs = [AsyncEngineArgs(**options, **place).create_engine_config() for place in places]
        # Two front ends in one process would register the same metrics.
        start = partial(AsyncLLM.from_vllm_config, disable_log_stats=size > 1)
        # Each rank's constructor waits for the others.
        with ThreadPoolExecutor(size) as pool:
            self.engines = list(pool.map(start, configs))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._request_ids = map(str, itertools.count())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda engine: engine.shutdown(), self.engines))
        self._run(_other_tasks_to_end())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def generate(self, *requests_by_rank, return_exceptions: bool = False) -> list:
        """Give each rank its (prompt, params) pairs, all queued before any rank takes a step."""
        return self._run(self._generate(requests_by_rank, return_exceptions))

    def call(self, method: str, *args) -> list:
        """Call a worker method on every rank."""
        return [self.call_rank(rank, method, *args) for rank in range(len(self.engines))]

    def call_rank(self, rank: int, method: str, *args):
        return self.call_workers(method, *args, rank=rank)[0]

    def call_workers(self, method: str, *args, rank: int = 0) -> list:
        """Call a method on each tensor-parallel worker of one rank."""
        return self._run(self.engines[rank].collective_rpc(method, args=args))

    def steps(self, rank: int = 0) -> Counter:
        """Steps so far by (microbatches, reason). Subtract two readings."""
        rows = self.call_rank(rank, "ubatch_steps")
        return Counter({(count, reason): steps for count, reason, steps in rows})

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT)

    async def _generate(self, requests_by_rank, return_exceptions):
        await asyncio.gather(
            *(engine.pause_generation(mode="keep", clear_cache=False) for engine in self.engines)
        )
        try:
            streams = [
                await engine.add_request(next(self._request_ids), _as_input(prompt), params)
                for engine, requests in zip(self.engines, requests_by_rank, strict=True)
                for prompt, params in requests
            ]
        finally:
            await asyncio.gather(*(engine.resume_generation() for engine in self.engines))
        return await asyncio.gather(*map(_last, streams), return_exceptions=return_exceptions)


def _as_input(prompt):
    return prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}


async def _last(stream):
    while not (output := await stream.get()).finished:
        pass
    return output


async def _other_tasks_to_end():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
