from unittest.mock import Mock

import httpx
import pytest

from thinkserve.cli import main


@pytest.mark.parametrize(
    "action, method",
    [(["get"], "GET"), (["set", "max_num_seqs=2"], "PATCH"), (["reset"], "DELETE")],
)
def test_the_role_goes_to_the_server_whose_refusal_is_shown(action, method, monkeypatch, capsys):
    refusal = {"error": {"message": "This server has no prefill groups."}}
    send = Mock(side_effect=lambda request, **_: httpx.Response(404, json=refusal, request=request))
    monkeypatch.setattr(httpx.Client, "send", send)
    monkeypatch.setenv("THINKSERVE_ADMIN_KEY", "a-key")
    assert main(["scheduler", *action, "--role", "prefill"]) == 1
    (request,) = send.call_args.args
    assert (request.method, request.url.raw_path) == (method, b"/admin/scheduler?role=prefill")
    assert "no prefill groups" in capsys.readouterr().err


def test_prefill_values_are_not_printed_as_the_section_of_the_other_role(capsys):
    assert main(["scheduler", "get", "--role", "prefill", "--yaml"]) == 2
    assert "prefill.engine" in capsys.readouterr().err
