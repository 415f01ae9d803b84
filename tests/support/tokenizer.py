"""A small byte-level BPE tokenizer with a ChatML template, for the tiny models."""

import json
import string
from pathlib import Path

EOS = "<|im_end|>"
PAD = "<|endoftext|>"
SPECIAL_TOKENS = [PAD, "<|im_start|>", EOS]
# Not special, as in Qwen3 and SmolLM3: they survive `skip_special_tokens`.
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

CHAT_TEMPLATE = """\
{%- if tools %}
    {{- '<|im_start|>system\\nTools:\\n' }}
    {%- for tool in tools %}{{ (tool | tojson) + '\\n' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (call.function.arguments | tojson) + '}</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def write_tokenizer(folder: Path) -> dict[str, int]:
    """Write the tokenizer's files and return its vocabulary."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    space, newline = "Ġ", "Ċ"  # as byte-level BPE spells them
    merges = [(newline, newline)]
    merges += [(consonant, vowel) for consonant in "bcdfghklmnprstvwy" for vowel in "aeiou"]
    merges += [(space, letter) for letter in string.ascii_lowercase]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]

    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS, "pad_token": PAD}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return tokenizer.get_vocab()


def is_plain_text(piece: str) -> bool:
    """Whether a vocabulary entry is printable ASCII, and neither a marker nor special."""
    text = piece.replace("Ġ", " ").replace("Ċ", "\n")
    return text.isascii() and piece not in SPECIAL_TOKENS + MARKERS
