import asyncio
import pickle
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import FinishReason

from cluster.stream import GenerationFailed
from deployments.adaptive.methods import Method
from deployments.adaptive.vocabulary import Markers
from scheduler_plugin.hints import Lane
from tests.cluster.stand_ins import deltas_of
from tests.deployments.adaptive.scripted import (
    ANSWER,
    EOS,
    LANES_OF_AN_EXIT,
    SURE,
    UNSURE,
    ScriptedSource,
    chat_prompt,
    decode,
    encode,
    logprob_of,
    loop_over,
    make_request,
    receive,
    run,
)

SUFFIX = "\n**Final Answer**\n\\boxed"
FILLER = "We add the two numbers once more, and see what comes of it. " * 10  # 141 tokens
GUESS = FILLER + "Perhaps it is 41.\n\n"
SOLUTION = "Wait, no. " + FILLER + "So it is 42.\n\n"
DOUBTS = "Wait, let me check. " + FILLER + "And again. " + FILLER
THINKING = "<think>\n" + GUESS + SOLUTION + DOUBTS
FULL_RUN = THINKING + "</think>\nIt is 42, after much thought." + EOS
CUT_RUN = "<think>\n" + GUESS + SOLUTION + "</think>" + ANSWER
SCHEMA = StructuredOutputsParams(json={"type": "integer"})


def numbered(text, count):
    """Thinking that goes on and on, and is not a loop."""
    return "".join(map(text.format, range(count)))


def once_solved(context):
    return SURE if "So it is 42" in context else UNSURE


def never(context):
    return UNSURE


def probe_positions(source, suffix=SUFFIX):
    skipped = len(source.requests[0].core.prompt_token_ids) + len(encode(suffix))
    return [len(probe.core.prompt_token_ids) - skipped for probe in source.in_lane(Lane.PROBE)]


class TestExit:
    @pytest.mark.parametrize("tokens_per_delta", [1, 3, 7])
    @pytest.mark.parametrize("probe_delay", [0, 5, 100])
    async def test_the_cut_depends_on_neither_timing_nor_batching(
        self, tokens_per_delta, probe_delay
    ):
        source = ScriptedSource(
            FULL_RUN, once_solved, tokens_per_delta=tokens_per_delta, probe_delay=probe_delay
        )
        received = await run(source)
        assert received.text == CUT_RUN
        assert received.finish_reason is FinishReason.STOP

    async def test_tokens_pass_straight_on_except_while_a_probe_runs(self):
        is_writing, at_once = False, []

        class Watched(ScriptedSource):
            async def deltas(self, request):
                nonlocal is_writing
                async for delta in super().deltas(request):
                    is_writing = True
                    yield delta
                    is_writing = False

        loop = loop_over(Watched(FULL_RUN, once_solved))
        await loop.generate(make_request(), lambda _: at_once.append(is_writing))
        assert 0.9 * len(at_once) < sum(at_once) < len(at_once)

    async def test_the_report_counts_what_was_spent_and_not_delivered(self):
        source = ScriptedSource(FULL_RUN, once_solved, probe_delay=50)
        report = (await run(source)).report
        assert (report.exit, report.probes) == ("early", 2)
        assert report.probe_tokens == len(encode(UNSURE[0])) + len(encode(SURE[0]))
        assert 50 <= report.discarded_tokens <= 60  # The main request ran on meanwhile.
        assert report.confidence == pytest.approx(1 - 9 * 0.0001)  # It is a first answer.
        assert report.reason == "settled"
        assert len(report.probe_latencies) == 2
        assert pickle.loads(pickle.dumps(report)) == report

    async def test_the_report_is_sent_first_and_then_only_when_it_changes(self):
        received = await run(ScriptedSource(FULL_RUN, once_solved))
        assert received.deltas[0].report is not None
        reports = [delta.report for delta in received.deltas if delta.report]
        assert [(each.exit, each.probes) for each in reports] == [
            ("natural", 0),
            ("natural", 1),
            ("early", 2),
        ]

    async def test_the_continuation_takes_over_from_a_parent_that_is_still_open(self):
        source = ScriptedSource(FULL_RUN, once_solved)
        await run(source)
        (rest,) = source.in_lane(Lane.CONTINUATION)
        assert decode(rest.core.prompt_token_ids) == chat_prompt() + CUT_RUN.removesuffix(ANSWER)
        assert (rest.parent, rest.engine) == ("r", "rank-1")
        assert "r" in source.open_at_admission[rest.id]

    async def test_a_parent_that_fails_once_it_is_replaced_does_no_harm(self):
        class EndsTheParent(ScriptedSource):
            async def deltas(self, request):
                async for delta in super().deltas(request):
                    if request.lane is Lane.NORMAL and self.in_lane(Lane.CONTINUATION):
                        raise GenerationFailed("aborted")
                    yield delta

        loop = loop_over(EndsTheParent(FULL_RUN, once_solved))
        assert (await receive(loop, make_request())).text == CUT_RUN

    async def test_only_the_first_delta_describes_a_prompt(self):
        # The first delta is so long that the first probe point splits it.
        source = ScriptedSource(FULL_RUN + FILLER, once_solved, tokens_per_delta=170)
        received = await run(source)
        assert received.text == CUT_RUN
        described = [d.output for d in received.deltas if d.output.prefill_stats or d.output.events]
        assert described == [received.deltas[0].output]

    async def test_the_operators_closing_phrase_is_used(self):
        markers = Markers("<think>", "</think>", "Time to answer.</think>")
        received = await run(ScriptedSource(FULL_RUN, once_solved), markers=markers)
        assert received.text.endswith("42.\n\nTime to answer.</think>" + ANSWER)

    async def test_qwen3_must_close_its_thinking_in_the_probe(self):
        def reply(context):
            return ("{42}\n</think>" if "So it is 42" in context else "{41}\n\nWait, hm"), 0.9999

        request = make_request(model="Qwen/Qwen3-8B")
        assert (await run(ScriptedSource(FULL_RUN, reply), request)).text == CUT_RUN

    async def test_with_no_settled_exit_allowed_there_are_no_probes(self):
        request = make_request()
        request = replace(request, adaptive=replace(request.adaptive, may_settle=False))
        received = await run(ScriptedSource(FULL_RUN), request)
        assert (received.text, received.report.probes) == (FULL_RUN, 0)

    async def test_a_method_of_ones_own_is_loaded_by_import_path(self):
        request = make_request()
        options = replace(request.adaptive, method=f"{__name__}:SecondProbe")
        received = await run(ScriptedSource(FULL_RUN, never), replace(request, adaptive=options))
        assert received.text == CUT_RUN


class SecondProbe(Method):
    def confidence(self, probes):
        return len(probes) == 2


class TestNoExit:
    @pytest.mark.parametrize("tokens_per_delta", [1, 7])
    async def test_the_output_is_that_of_the_loop_off(self, tokens_per_delta):
        source = ScriptedSource(FULL_RUN, never, tokens_per_delta=tokens_per_delta)
        received = await run(source)
        assert received.token_ids == encode(FULL_RUN)
        assert (received.report.exit, received.report.probes) == ("natural", 2)
        assert received.report.discarded_tokens == 0
        assert len(source.in_lane(Lane.NORMAL)) == 1

    @pytest.mark.parametrize("error", [GenerationFailed("no room"), ConnectionError()])
    async def test_a_probe_that_fails_releases_the_held_tokens(self, error):
        def fail(context):
            raise error

        received = await run(ScriptedSource(FULL_RUN, fail))
        assert received.token_ids == encode(FULL_RUN)
        assert received.report.probes >= 1

    async def test_a_probe_that_times_out_releases_the_held_tokens(self):
        gave_up = asyncio.Event()

        async def hang(context):
            try:
                await asyncio.Event().wait()
            finally:
                gave_up.set()

        class ThinksUntilThen(ScriptedSource):
            async def deltas(self, request):
                async for delta in super().deltas(request):
                    if decode(delta.output.new_token_ids) == "</think>":
                        await gave_up.wait()
                    yield delta

        received = await run(ThinksUntilThen(FULL_RUN, hang), probe_timeout_s=0.01)
        assert received.token_ids == encode(FULL_RUN)

    async def test_a_stream_that_fails_during_a_probe_ends_where_it_might_have_exited(self):
        class Dies(ScriptedSource):
            async def deltas(self, request):
                async for delta in super().deltas(request):
                    delta.output.finish_reason = None
                    yield delta
                raise GenerationFailed("the engine died")

        output, token_ids = "<think>\n" + GUESS + "Wait, one more thing", []
        with pytest.raises(GenerationFailed, match="the engine died"):
            async for delta in deltas_of(loop_over(Dies(output, probe_delay=50)), make_request()):
                token_ids += delta.output.new_token_ids
        assert token_ids == encode("<think>\n" + GUESS + "Wait")[:-1]

    @pytest.mark.parametrize("ending", ["</think>", "<tool_call>"])
    async def test_a_probe_that_returns_after_the_thinking_is_ignored(self, ending):
        output = "<think>\n" + GUESS + SOLUTION.rstrip() + ending + FILLER + EOS
        source = ScriptedSource(output, probe_delay=200)
        request = make_request()
        request = replace(request, adaptive=replace(request.adaptive, has_tools=True))
        received = await run(source, request)
        assert received.token_ids == encode(output)
        assert (received.report.exit, received.report.probes) == ("natural", 1)

    @pytest.mark.parametrize("probe_delay", [0, 20])
    async def test_thinking_that_is_about_to_end_is_left_alone_however_fast_the_probe(
        self, probe_delay
    ):
        output = "<think>\n" + GUESS + "Wait, that is all there is.\n</think>\nIt is 41." + EOS
        assert (await run(ScriptedSource(output, probe_delay=probe_delay))).text == output

    @pytest.mark.parametrize("boxed", ["def add(a, b)", "\\text{The answer}", "O(n)", "", "..."])
    async def test_a_confident_box_that_holds_no_value_settles_nothing(self, boxed):
        source = ScriptedSource(FULL_RUN, lambda context: ("{" + boxed + "}\n", 0.9999))
        received = await run(source, make_request({"token_interval": 16}))
        assert received.report.probes > 0
        assert received.text == FULL_RUN

    async def test_thinking_that_turns_to_code_is_not_probed(self):
        output = FULL_RUN.replace("<think>\n", "<think>\n```python\nprint(42)\n```\n")
        request = make_request()
        request = replace(request, adaptive=replace(request.adaptive, reads_past_code=False))
        received = await run(ScriptedSource(output), request)
        assert (received.text, received.report.probes) == (output, 0)


class TestProbes:
    async def test_a_probe_extends_the_chain_on_the_same_rank_with_the_same_cache_keys(self):
        request = make_request()
        request.core.cache_salt, request.core.lora_request = "salt", "adapter"
        source = ScriptedSource(FULL_RUN, never)
        await run(source, request)
        probe = source.in_lane(Lane.PROBE)[0]
        assert decode(probe.core.prompt_token_ids) == chat_prompt() + "<think>\n" + GUESS + SUFFIX
        assert probe.engine == "rank-1"
        assert (probe.core.cache_salt, probe.core.lora_request) == ("salt", "adapter")

    async def test_the_clients_sampling_applies_to_the_answer_and_never_to_probes(self):
        sampling = {
            "temperature": 0.7,
            "stop": ["}"],
            "frequency_penalty": 1.0,
            "presence_penalty": 1.0,
            "repetition_penalty": 1.5,
            "logit_bias": {7: 5.0},
            "structured_outputs": SCHEMA,
            "thinking_token_budget": 4000,
        }
        source = ScriptedSource(FULL_RUN, once_solved)
        await run(source, make_request(prompt_logprobs=1, **sampling))

        (rest,) = source.in_lane(Lane.CONTINUATION)
        assert {name: getattr(rest.core.sampling_params, name) for name in sampling} == sampling
        assert rest.core.reasoning_ended
        params = source.in_lane(Lane.PROBE)[0].core.sampling_params
        assert [getattr(params, name) for name in sampling] == [0, [], 0, 0, 1, None, None, None]
        assert not params.skip_reading_prefix_cache

    async def test_probes_stand_before_wait_and_at_least_an_interval_apart(self):
        output = "<think>\n" + numbered("It may be {}. Wait, is it? ", 60) + "</think>" + ANSWER
        source = ScriptedSource(output, lambda context: ("{41}\n", 0.9))
        await run(source, make_request({"token_interval": 40}))
        positions = probe_positions(source)
        assert len(positions) >= 10
        assert {decode(encode(output)[position]) for position in positions} == {" Wait"}
        assert all(later - earlier >= 40 for earlier, later in pairwise([0, *positions]))

    async def test_without_a_wait_probes_stand_at_paragraph_ends(self):
        output = "<think>\n" + numbered("Here is short paragraph {}.\n\n", 60) + "</think>" + ANSWER
        source = ScriptedSource(output, never)
        await run(source)
        positions = probe_positions(source)
        assert len(positions) == 3
        assert all(decode(encode(output)[:position]).endswith("\n\n") for position in positions)

    async def test_prompting_probes_every_interval_and_reads_past_the_brace(self):
        def reply(context):
            return "42} \\]\n\n" + ("Done." if "So it is 42" in context else "But wait"), 0.5

        source = ScriptedSource(FULL_RUN, reply)
        request = make_request({"method": "prompting", "token_interval": 32})
        received = await run(source, request)
        solved_at = len(encode("<think>\n" + GUESS + SOLUTION))
        cut = (solved_at // 32 + 3) * 32
        assert probe_positions(source, request.adaptive.prompt) == list(range(32, cut + 1, 32))
        assert received.text == decode(encode(FULL_RUN)[:cut]) + "\n</think>" + ANSWER

    @pytest.mark.parametrize("not_ready", [" No.", " Not yet, I need 2 steps.", " Let me think."])
    async def test_a_free_text_prompt_works(self, not_ready):
        def reply(context):
            assert context.endswith("the answer now?")
            return (" Yes, it is 42." if "So it is 42" in context else not_ready) + EOS, 0.5

        prompt = "Do you think you can provide the answer now?"
        request = make_request({"method": "prompting", "prompt": prompt, "window": 2})
        received = await run(ScriptedSource(FULL_RUN, reply), request)
        assert received.report.exit == "early"
        assert "So it is 42" in received.text


class TestWhereThinkingIs:
    async def test_the_opening_marker_may_be_in_the_prompt(self):
        source = ScriptedSource(FULL_RUN.removeprefix("<think>\n"), once_solved)
        received = await run(source, make_request(prompt=chat_prompt() + "<think>\n"))
        assert received.text == CUT_RUN.removeprefix("<think>\n")

    async def test_markers_in_earlier_turns_do_not_count(self):
        prompt = chat_prompt("Hello", "<think>Hm.</think>Hi", "What is </think> for?")
        received = await run(ScriptedSource(FULL_RUN, once_solved), make_request(prompt=prompt))
        assert received.text == CUT_RUN

    @pytest.mark.parametrize(
        "request_",
        [
            lambda: make_request(prompt=chat_prompt(enable_thinking=False)),
            lambda: make_request(adaptive=False),
            lambda: make_request(stop_token_ids=encode("</think>")),
        ],
        ids=["thinking off", "loop off", "no answer wanted"],
    )
    async def test_the_loop_does_not_run_and_sends_no_report(self, request_):
        received = await run(ScriptedSource(FULL_RUN), request_())
        assert (received.text, received.report) == (FULL_RUN, None)

    @pytest.mark.parametrize("opening", ["<think>\nEasy.\n</think>\nWrite ", "Write "])
    async def test_a_literal_marker_in_the_answer_opens_nothing(self, opening):
        output = opening + FULL_RUN
        prompt = chat_prompt("How do I use <think>?")
        received = await run(ScriptedSource(output), make_request(prompt=prompt))
        assert (received.text, received.report.probes) == (output, 0)

    async def test_without_markers_the_model_is_prompted_to_state_its_answer(self):
        source = ScriptedSource(GUESS + SOLUTION + DOUBTS + EOS, once_solved, answer=" 42." + EOS)
        received = await run(source, markers=None)
        assert received.text == GUESS + SOLUTION + "Therefore, the final answer is 42." + EOS

    async def test_output_that_a_grammar_binds_from_its_first_token_is_not_cut(self):
        request = make_request(structured_outputs=SCHEMA)
        assert (await run(ScriptedSource(FULL_RUN), request, markers=None)).report is None
        request.core.reasoning_ended = True
        assert (await run(ScriptedSource(FULL_RUN), request)).report is None


class TestLimits:
    @pytest.mark.parametrize("room", [-5, 0, 1, 2, 3, 11, 12, 13, 20])
    async def test_running_out_of_max_tokens_finishes_with_length(self, room):
        max_tokens = len(encode("<think>\n" + GUESS)) + room
        source = ScriptedSource(FULL_RUN, answer=FILLER)
        received = await run(source, make_request({"answer_reserve": 0}, max_tokens=max_tokens))
        assert len(received.token_ids) == max_tokens
        assert received.finish_reason is FinishReason.LENGTH
        assert (received.report.exit == "early") == (room > 11)

    async def test_no_probe_exceeds_the_context_length(self):
        prompt = len(encode(chat_prompt()))
        request = make_request({"method": "prompting", "token_interval": 32}, max_tokens=100)
        source = ScriptedSource(FULL_RUN, lambda context: ("41} But", 0.5))
        await run(source, request, max_model_len=prompt + 100)
        probes = [probe.core for probe in source.in_lane(Lane.PROBE)]
        assert probes
        for probe in probes:
            assert len(probe.prompt_token_ids) + probe.sampling_params.max_tokens <= prompt + 100


class TestStream:
    @pytest.mark.parametrize("tokens_per_delta", [1, 7])
    async def test_logprobs_line_up_with_the_delivered_tokens(self, tokens_per_delta):
        source = ScriptedSource(FULL_RUN, once_solved, tokens_per_delta=tokens_per_delta)
        received = await run(source, make_request(logprobs=2))
        rows = [delta.output.new_logprobs for delta in received.deltas]
        ids = np.concatenate([each.logprob_token_ids for each in rows])
        assert ids.shape[1] == 3
        assert ids[:, 0].tolist() == received.token_ids
        expected = [0 if decode(each) == "</think>" else logprob_of(each) for each in ids[:, 0]]
        assert np.concatenate([each.logprobs for each in rows])[:, 0].tolist() == expected

    @pytest.mark.parametrize("interval", [20, 21, 22])
    async def test_no_cut_falls_inside_a_character(self, interval):
        assert len(encode("🦩")) == 3
        source = ScriptedSource("<think>\n" + "🦩" * 40, lambda context: ("42}", 0.5))
        request = make_request({"method": "prompting", "token_interval": interval, "window": 1})
        thinking, _, _ = (await run(source, request)).text.partition("\n</think>")
        assert thinking in ("<think>\n" + "🦩" * 6, "<think>\n" + "🦩" * 7)

    async def test_concurrent_choices_each_have_their_own_state(self):
        source = ScriptedSource(FULL_RUN, lambda c: once_solved(c) if "easy" in c else UNSURE)
        loop = loop_over(source)
        requests = [
            make_request(prompt=chat_prompt(("An easy sum", "A hard sum")[i % 2]), id=f"r{i}")
            for i in range(6)
        ]
        results = await asyncio.gather(*(receive(loop, each) for each in requests))
        assert [each.text for each in results] == [CUT_RUN, FULL_RUN] * 3
        assert [each.report.probes for each in results] == [2] * 6
        assert len({request.id for request in source.requests}) == len(source.requests)

    @pytest.mark.parametrize("lane", list(LANES_OF_AN_EXIT))
    async def test_a_disconnect_cancels_the_main_request_and_its_probes(self, lane):
        source = ScriptedSource(FULL_RUN, probe_delay=20)
        tasks = asyncio.all_tasks()
        client = asyncio.create_task(receive(loop_over(source), make_request()))
        while not source.in_lane(lane):  # noqa: ASYNC110 - the source counts these turns
            await asyncio.sleep(0)
        assert source.in_lane(lane)[0].id in source.open
        client.cancel()
        await asyncio.wait([client])
        assert not source.open
        assert asyncio.all_tasks() == tasks

    async def test_a_client_that_cannot_take_a_delta_ends_its_request(self):
        source = ScriptedSource(FULL_RUN)
        with pytest.raises(ZeroDivisionError):
            await loop_over(source).generate(make_request(), lambda _: 1 / 0)
        assert not source.open

    async def test_probes_and_the_answer_belong_to_the_requests_model_and_tenant(self):
        source = ScriptedSource(FULL_RUN, once_solved)
        await run(source, replace(make_request(), model="big", tenant="search"))
        carried = {(each.lane, each.model, each.tenant) for each in source.requests}
        assert carried == {(lane, "big", "search") for lane in LANES_OF_AN_EXIT}
