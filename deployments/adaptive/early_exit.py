"""Close the thinking, and have the model write its own answer."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from cluster.stream import Delta, GenerationRequest
from deployments.adaptive.chain import ANSWER_CUE, Chain
from deployments.adaptive.main_stream import MainStream
from deployments.adaptive.prober import Backend
from deployments.adaptive.splice import continuation, join

_MOST_TOKENS_HELD = 8


async def answer_after_exit(
    backend: Backend, request: GenerationRequest, chain: Chain, main: MainStream
) -> AsyncGenerator[Delta, None]:
    """The closing tokens and the answer, in place of the tokens that `main` holds back."""
    thinking, inserted = chain.token_ids[: main.position], chain.closing(main.position)
    cued = inserted + backend.vocabulary.encode(ANSWER_CUE)
    rest = continuation(request, thinking + inserted, main.engine)

    async with AsyncExitStack() as streams:
        answer = await streams.enter_async_context(aclosing(backend.source.generate(rest)))
        opening = [await anext(answer)]
        await main.close()  # Only now, so that the continuation gets the main request's slot.

        has_room_for_cue = len(thinking) + len(cued) < backend.token_limit(request)
        if await _thinks_again(backend, opening, answer) and has_room_for_cue:
            # Begin the answer for it. The new request takes over the slot in its turn.
            again = continuation(request, thinking + cued, opening[-1].engine)
            again = replace(again.continued(f"{rest.id}-cued", []), parent=rest.id)
            rethinking, inserted = answer, cued
            answer = await streams.enter_async_context(aclosing(backend.source.generate(again)))
            opening = [await anext(answer)]
            await rethinking.aclose()

        for delta in (*join(inserted, opening[0]), *opening[1:]):
            yield delta
        async for delta in answer:
            yield delta


async def _thinks_again(
    backend: Backend, opening: list[Delta], answer: AsyncGenerator[Delta, None]
) -> bool:
    """Whether the answer begins with the opening marker. Reads into `opening` until that shows."""
    while markers := backend.vocabulary.markers:
        token_ids = [each for delta in opening for each in delta.output.new_token_ids]
        text = backend.vocabulary.decode(token_ids).lstrip()
        if text.startswith(markers.start):
            return True
        may_yet = markers.start.startswith(text) and len(token_ids) < _MOST_TOKENS_HELD
        if not may_yet or opening[-1].output.finished:
            break
        opening.append(await anext(answer))
    return False
