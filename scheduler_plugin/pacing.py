"""How fast probes and continuations compute their prompts, in a group whose ranks step together.

One prefill on any rank takes the step off its full CUDA graph, and out of its microbatches, for the
whole group. With a thousand chains, some probe would do that in nearly every step. But vLLM runs a
prefill of one token as a decode, so a short prompt goes a token a step. A longer one waits for the
beat: a step that the ranks count off together, so that their prefills fall in the same one.
"""

from dataclasses import dataclass

from vllm.config import VllmConfig

from scheduler_plugin.hints import Lane

BEAT = 16
"""Steps from one beat to the next."""
_SHORT_PROMPT = 48


@dataclass(frozen=True)
class Pacing:
    goes_by_token: bool
    """False with speculative decoding, where a decode has several tokens and a prefill cannot."""

    def tokens_now(self, lane: Lane, left: int, allowed: int, is_beat: bool) -> int:
        """How many to compute in this step, of the `left` tokens of a prompt and `allowed`."""
        is_short = left <= _SHORT_PROMPT
        if left <= 1 or (lane.replaces_parent and not is_short):
            return allowed  # An answer that has lost its cache is as urgent as a client's prompt.
        if is_short and self.goes_by_token:
            return min(allowed, 1)
        return allowed if is_beat else 0


def pacing_for(config: VllmConfig) -> Pacing | None:
    """None if a prefill costs the other ranks nothing, or if the user has set a beat for all."""
    scheduler = config.scheduler_config
    is_lockstep = config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
    has_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    if not (is_lockstep and has_graphs) or scheduler.prefill_schedule_interval > 1:
        return None
    return Pacing(scheduler.enable_chunked_prefill and config.speculative_config is None)
