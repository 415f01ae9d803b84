"""How many Gateways run, and the limits that they put on requests."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_NESTING = 64
"""The deepest nesting of JSON arrays and objects in a request body."""

MAX_OPTION_SIZE = 2**16
"""The most characters and values, together, in a field that holds no part of the prompt."""

MAX_COPIED_OPTION_SIZE = 2**23
"""The same for all such fields, counted once for each choice, since each choice gets a copy."""

MAX_TRUNCATION_RATIO = 4096
"""Characters of text for each of `truncate_prompt_tokens`, unless `truncation_side` is given."""

MAX_UPLOAD_BYTES = 2**28
"""What the bodies that are still arriving may hold together, or two of the largest size if more."""

MIN_UPLOAD_BYTES_PER_S = 2**13


class GatewaySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    replicas: int = Field(default=1, ge=1, le=1024)
    """Gateway replicas to keep, and as many of AdaptiveCompute."""

    max_replicas: int = Field(default=1, ge=1, le=1024)
    """The most replicas of Gateway, and of AdaptiveCompute. Each scales on its own load."""

    streams_per_replica: int = Field(default=256, ge=1)
    """Add a Gateway or AdaptiveCompute replica above this many open streams for each."""

    max_requests: int = Field(default=4096, ge=1)
    """Choices, running or queued, that one Gateway holds. Beyond that it answers 503."""

    ingress: Literal["auto", "proxy", "pod"] = "auto"
    """With auto, a plain start on one machine runs no Serve proxy: the Gateways listen. With pod,
    they listen on a cluster too, ahead of each node's proxy."""

    tenants_file: str | None = Field(default=None, min_length=1)
    """A YAML file of tenants and their keys' digests. It is read again when it changes."""

    tenant_header: str | None = Field(default=None, pattern=r"^[A-Za-z0-9-]{1,64}$")
    """The header in which a trusted proxy names the tenant."""

    chunks_per_s: int = Field(default=250, ge=1)
    """Stream chunks a second, from one Gateway, beyond which each carries several tokens."""

    max_body_bytes: int = Field(default=32 * 2**20, ge=1024)
    """The largest request body. A larger one gets a 413."""

    body_timeout_s: float = Field(default=30, gt=0, le=86_400)
    """A body that stalls for this long, or falls this far behind 8 KiB a second, gets a 408."""

    max_body_values: int = Field(default=1_250_000, ge=1024)
    """The most JSON values in a request body. Each token id is one."""

    max_body_objects: int = Field(default=50_000, ge=128)
    """The most JSON objects and arrays in a request body. A message takes one to five."""

    max_messages: int = Field(default=8192, ge=1)
    """The most messages, or input items, in one request."""

    max_tools: int = Field(default=1024, ge=1)
    """The most tools in one request."""

    max_text_chars: int = Field(default=4 * 2**20, ge=1024)
    """The most characters of text in a request. Images, audio and embeddings do not count."""

    max_schema_size: int = Field(default=2**18, ge=1024)
    """The most characters and values, together, in a structured output's schema or grammar."""

    max_n: int = Field(default=1024, ge=1)
    """The most choices for one prompt."""

    max_prompt_tokens: int = Field(default=2**22, ge=1)
    """The most prompt tokens in one request, with each prompt counted once for each choice."""

    max_prompt_logprobs: int = Field(default=2**17, ge=1)
    """The most logprobs that one request may ask for on its prompts, over all its choices. One
    prompt may have a quarter of them."""

    max_reply_logprobs: int = Field(default=2**23, ge=1)
    """The most logprobs in one reply, over all its choices. A Gateway holds four times as many."""

    max_stored_bytes: int = Field(default=2**30, ge=1024)
    """The size of each Gateway's store of responses, for all models. Beyond it, the tenant that
    has stored most loses its oldest."""

    max_stored_age_s: float = Field(default=7 * 86_400, gt=0, le=365 * 86_400)
    """How long a stored response is kept after it has finished. The default is a week."""

    @property
    def may_be_several(self) -> bool:
        return max(self.replicas, self.max_replicas) > 1
