from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster.stream import Delta
from deployments.adaptive.splice import split


def test_what_ends_a_request_stays_with_its_last_token():
    ending = {"finish_reason": FinishReason.STOP, "kv_transfer_params": {"remote_block_ids": [1]}}
    head, rest = split(Delta(EngineCoreOutput("r", [1, 2, 3], **ending), "engine", 0), 1)
    assert head.output == EngineCoreOutput("r", [1])
    assert rest.output == EngineCoreOutput("r", [2, 3], **ending)
