"""Model folders with no weights, whose tokenizers and chat templates mimic each family's.

The templates are our own. Each keeps what matters to the loop: the control tokens, who opens the
thinking, and the variable that switches it.
"""

import base64
import json
from dataclasses import dataclass

from mistral_common.tokens.tokenizers.base import SpecialTokens
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TAGS = ("<think>", "</think>")
CHANNEL = ("<|channel>", "<channel|>")
BRACKETS = ("[THINK]", "[/THINK]")
CALL_TAGS = ("<tool_call>", "</tool_call>")
OTHER_END = "<|end_of_text|>"
"""Only `generation_config.json` says that this token ends a turn."""

_DROP_OLD_THINKING = "m.content.split('</think>')[-1]"
_THINKING_IS_OFF = "enable_thinking is defined and not enable_thinking"


@dataclass(frozen=True)
class Format:
    user: tuple[str, ...]
    """The pieces before a user's message. Those in angle or square brackets are control tokens."""
    assistant: tuple[str, ...]
    end_of_turn: str
    new_turn: str = ""
    """Jinja for what follows `assistant` in the turn that the model is to write."""
    old_answer: str = "m.content"
    preamble: str = ""
    added: tuple[str, ...] = TAGS
    """Tokens that survive `skip_special_tokens`."""
    special: tuple[str, ...] = ()

    @property
    def template(self):
        user, assistant = "".join(self.user), "".join(self.assistant)
        return (
            f"{self.preamble}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
            f"{assistant}{{{{ {self.old_answer} }}}}{{% else %}}{user}{{{{ m.content }}}}"
            f"{{% endif %}}{self.end_of_turn}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{assistant}{self.new_turn}{{% endif %}}"
        )

    def write(self, folder):
        pieces = (*self.user, *self.assistant, self.end_of_turn, OTHER_END, *self.special)
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([piece for piece in pieces if piece[0] in "<["])
        tokenizer.add_tokens(list(self.added))
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_of_turn}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        ends = [tokenizer.token_to_id(each) for each in (self.end_of_turn, OTHER_END)]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        (folder / "chat_template.jinja").write_text(self.template)


@dataclass(frozen=True)
class MistralFormat:
    """Mistral's own files, which vLLM loads with `mistral_common`. There is no chat template."""

    version: str
    system_prompt: str
    missing: tuple[str, ...] = ()

    def write(self, folder):
        special = [token.value for token in SpecialTokens if token.value not in self.missing]
        tekken = {
            "config": {
                "pattern": r"\S+|\s+",
                "num_vocab_tokens": 256,
                "default_vocab_size": 256 + len(special),
                "default_num_special_tokens": len(special),
                "version": self.version,
            },
            "vocab": [
                {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
                for i in range(256)
            ],
            "special_tokens": [
                {"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(special)
            ],
        }
        (folder / "tekken.json").write_text(json.dumps(tekken))
        (folder / "SYSTEM_PROMPT.txt").write_text(self.system_prompt)
        (folder / "consolidated.safetensors").touch()  # By this name vLLM knows the format.


def _chatml(**more):
    return Format(("<|im_start|>", "user\n"), ("<|im_start|>", "assistant\n"), "<|im_end|>", **more)


def _deepseek(**more):
    return Format(
        ("<\uff5cUser\uff5c>",), ("<\uff5cAssistant\uff5c>",), "<\uff5cend\uff5c>", **more
    )


def _glm(new_turn):
    return Format(
        ("<|user|>",),
        ("<|assistant|>",),
        "<|endoftext|>",
        new_turn,
        old_answer=f"'<think></think>' + {_DROP_OLD_THINKING}",
        preamble="[gMASK]",
        added=(*TAGS, *CALL_TAGS),
        special=("[gMASK]",),
    )


def _gemma(new_turn):
    return Format(
        ("<|turn>", "user\n"),
        ("<|turn>", "model\n"),
        "<turn|>",
        new_turn,
        old_answer="m.content.split('<|channel>')[0] + m.content.split('<channel|>')[-1]",
        preamble="{% if enable_thinking %}<|turn>system\n<|think|><turn|>{% endif %}",
        added=(),
        special=(*CHANNEL, "<|think|>", "<|tool_call>", "<tool_call|>"),
    )


def _kimi(**more):
    user, assistant = ("<|im_user|>", "user"), ("<|im_assistant|>", "assistant")
    return Format((*user, "<|im_middle|>"), (*assistant, "<|im_middle|>"), "<|im_end|>", **more)


def _either(condition, then, otherwise=""):
    return f"{{% if {condition} %}}{then}{{% else %}}{otherwise}{{% endif %}}"


_EMPTY_THINKING = "<think>\n\n</think>\n\n"
_V31_TURN = _either("thinking", "<think>", "</think>")

FORMATS = {
    "r1": _deepseek(new_turn="<think>\n"),
    "r1-0528": _deepseek(old_answer=_DROP_OLD_THINKING),
    "qwen3": _chatml(new_turn=_either(_THINKING_IS_OFF, _EMPTY_THINKING), added=TAGS + CALL_TAGS),
    "qwen3.5": _chatml(new_turn=_either(_THINKING_IS_OFF, _EMPTY_THINKING, "<think>\n")),
    "qwen3.5-small": _chatml(new_turn=_either("enable_thinking", "<think>\n", _EMPTY_THINKING)),
    "glm-4.5": _glm(_either(_THINKING_IS_OFF, "<think></think>")),
    "glm-4.7": _glm(_either(_THINKING_IS_OFF, "</think>", "<think>")),
    "deepseek-v3.1": _deepseek(new_turn=_V31_TURN),
    "gemma-4": _gemma(_either("not enable_thinking", "<|channel>thought\n<channel|>")),
    "gemma-4-small": _gemma(""),
    "kimi-k2-thinking": _kimi(
        old_answer="'<think></think>' + m.content", added=(*TAGS, "<|tool_calls_section_begin|>")
    ),
    "magistral": MistralFormat("v13", "Draft your thoughts between [THINK] and [/THINK]."),
    "magistral-hf": Format(
        ("[INST]",),
        ("[/INST]",),
        "</s>",
        preamble="Draft your thoughts between [THINK] and [/THINK].",
        added=(),
        special=(*BRACKETS, "[TOOL_CALLS]"),
    ),
    # The first Magistral has no tokens for thinking.
    "magistral-2506": MistralFormat("v11", "Draft your thoughts after <think>.", missing=BRACKETS),
    "gpt-oss": Format(
        ("<|start|>", "user", "<|message|>"),
        ("<|start|>", "assistant"),
        "<|end|>",
        old_answer="'<|channel|>final<|message|>' + m.content",
        added=(),
        special=("<|channel|>",),
    ),
    "deepseek-v4": _deepseek(new_turn=_V31_TURN, preamble="{# Tools are called in DSML. #}"),
    # These never think, though the first three have the tokens for it.
    "qwen3-instruct": _chatml(old_answer=_DROP_OLD_THINKING),
    "deepseek-v3": _deepseek(),
    "kimi-k2-instruct": _kimi(),
    "mistral-small": MistralFormat("v13", "Be helpful."),
    "plain": _chatml(added=()),
}

# The loop never looks at the network, so all families share a small one.
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "dtype": "float32",
}


def write_model(folder, family):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    FORMATS[family].write(folder)
    return str(folder)
