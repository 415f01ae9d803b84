"""A line fitted to Llama-2-70B on eight H100s, as measured for Splitwise (ISCA 2024) and published
in Mutinifni/splitwise-sim."""

STEP_S, DECODE_S, PREFILL_TOKEN_S = 0.03, 0.00031, 0.00009


def step_seconds(decodes: int, prefill_tokens: int) -> float:
    return STEP_S + DECODE_S * decodes + PREFILL_TOKEN_S * prefill_tokens
