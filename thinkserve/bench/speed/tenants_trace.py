"""Read a CSV file of tenants' requests, as `bench tenants` and `bench routing` take it."""

import csv
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt

from thinkserve.bench.common.text_file import read_lines
from thinkserve.bench.common.validation import validated
from thinkserve.errors import UserError

_LONGEST_S, _MOST_TOKENS = 86_400, 10**6


class TenantsRequest(BaseModel):
    at_s: float = Field(ge=0, le=_LONGEST_S)
    tenant: str = Field(min_length=1)
    prompt_tokens: NonNegativeInt
    thinking_tokens: int = Field(ge=0, le=_MOST_TOKENS)
    answer_tokens: int = Field(ge=0, le=_MOST_TOKENS)

    @property
    def output_tokens(self) -> int:
        return max(1, self.thinking_tokens + self.answer_tokens)


def read_tenants_trace(path: Path) -> list[TenantsRequest]:
    reader = csv.DictReader(read_lines(path), skipinitialspace=True)
    try:
        requests = [
            validated(TenantsRequest, cells, f"{path}, line {reader.line_num}: ")
            for cells in reader
        ]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}") from None
    if not requests:
        raise UserError(f"{path} holds no requests")
    return requests
