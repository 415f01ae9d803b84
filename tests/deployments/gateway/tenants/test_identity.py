"""Which tenant a request is, what it may reach, and a file that changes under traffic."""

import logging
from types import SimpleNamespace

import pytest

from cluster.transport.handle import Handle
from deployments.controller.tenants.service import OTHERS
from deployments.gateway.config import GatewaySettings
from deployments.gateway.tenants import watched_file
from deployments.gateway.tenants.config import MAX_TENANTS, TenantSettings
from deployments.gateway.tenants.identity import Credentials, Directory, Sender
from deployments.gateway.tenants.tenancy import Tenancy
from tests.cluster.stand_ins import eventually
from tests.deployments.adaptive.conftest import serve_log
from tests.deployments.gateway.rig import gateway
from tests.deployments.gateway.tenants.rig import (
    HI,
    admin_view,
    complete,
    deployed,
    open_stream,
    sum_of,
)
from tests.support.tenants import headers_of, key_of, write_tenants

__all__ = ["serve_log"]

DIGEST = "a" * 64
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/chat/completions/batch": CHAT | {"messages": [CHAT["messages"]]},
    "/v1/completions": HI,
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": CHAT,
    "/invocations": CHAT,
}


@pytest.mark.parametrize(
    ("plain_keys", "has_file", "digests", "plain_key", "named", "expected"),
    [
        (1, True, ["b" * 64, DIGEST], None, ["ads"], "search"),
        (1, True, [], None, ["ads"], 401),
        (1, True, [], 1, ["ads"], "ads"),
        (1, True, [], 1, [], "key-1"),
        (0, True, [], None, ["ads"], "ads"),
        (0, True, [], None, ["new"], 403),
        (0, True, ["b" * 64], None, [], 401),
        (0, False, [], None, ["new"], "new"),
        (0, False, [], None, [], "default"),
        (0, False, [], None, ['a"b'], 400),
        (0, False, [], None, ["a", "b"], 400),
    ],
)
def test_a_files_key_comes_before_the_header_and_the_header_before_a_plain_key(
    plain_keys, has_file, digests, plain_key, named, expected
):
    directory = Directory("abc"[:plain_keys], has_file, "x-team")
    if has_file:
        keys = {"search": (DIGEST,), "ads": ()}
        directory.replace({name: TenantSettings(key_sha256=own) for name, own in keys.items()})
    found = directory.identify(Credentials(digests, plain_key, named))
    assert (found.tenant.name if isinstance(found, Sender) else found.status) == expected


def test_names_from_a_header_get_only_so_many_accounts():
    tenancy = Tenancy(GatewaySettings(tenant_header="x-team"), [], dict, Handle(None))
    names = {tenancy.account_of(f"t{number}").name for number in range(2 * MAX_TENANTS)}
    assert names == {OTHERS, *(f"t{number}" for number in range(MAX_TENANTS))}


async def test_a_tenant_reaches_its_own_models_on_every_api_and_nothing_shared(
    tmp_path, monkeypatch, serve_log
):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    tenants = {"search": {"weight": 3, "models": ["small"]}, "ads": {"models": []}}
    async with deployed(tmp_path, **tenants) as deployment:
        options = {"api_key": ["plain"], "served_model_name": ["big", "small"]}
        rig = await deployment.add_gateway("a", {"tenant_header": "X-Team"}, **options)
        search, plain = {"x-api-key": key_of("search")}, {"Authorization": "Bearer plain"}
        for path, body in GENERATING.items():
            flex = body | {"model": "small", "service_tier": "flex"}
            assert (await rig.http.post(path, json=flex, headers=search)).status_code == 200
            sent = rig.engines[0].requests.pop()
            assert (sent.tenant, sent.weight, sent.is_background) == ("search", 3, True)
        for path, body in (GENERATING | {"/tokenize": {"prompt": "a"}}).items():
            reply = await rig.http.post(path, json=body | {"model": "big"}, headers=search)
            assert reply.status_code == 404
            assert reply.json()["error"]["message"] == "The model `big` does not exist."
        assert [(await complete(rig, name)).status_code for name in tenants] == [200, 404]

        for headers, models, status in [
            (search, ["small"], 403),
            (plain | {"x-team": "search"}, ["small"], 403),
            (plain, ["big", "small"], 200),
        ]:
            listed = (await rig.http.get("/v1/models", headers=headers)).json()["data"]
            assert [each["id"] for each in listed] == models
            assert (await rig.http.post("/reset_mm_cache", headers=headers)).status_code == status
        assert (await rig.http.get("/v1/models", headers={"x-team": "search"})).status_code == 401
    assert serve_log(logging.WARNING) == []
    assert not [line for line in serve_log(logging.INFO) if key_of("search") in line]


async def test_a_revoked_key_stops_working_and_its_stream_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(watched_file, "PERIOD_S", 0.02)
    async with deployed(tmp_path, search={}, ads={}) as deployment:
        rig = await deployment.add_gateway("a")
        rig.engines[0].running.clear()
        stream = await open_stream(rig, "ads")
        write_tenants(deployment.path, search={})
        await eventually(lambda: "ads" not in rig.tenancy.directory.listed)
        rig.engines[0].running.set()
        assert b'"length"' in await stream.aread()
        assert [(await complete(rig, name)).status_code for name in ("ads", "search")] == [401, 200]


async def test_a_broken_file_leaves_the_last_good_one_even_for_a_new_gateway(tmp_path, serve_log):
    async with deployed(tmp_path, search={}) as deployment:
        first, path = await deployment.add_gateway("a"), deployment.path
        assert (await admin_view(first))["file_error"] is None
        for count, (text, cause) in enumerate([("a: [", "YAML"), ("", "empty"), (None, "No such")]):
            path.unlink() if text is None else path.write_text(text)
            for _ in range(2):
                await first.tenancy.file.check()
            assert len(serve_log(logging.ERROR)) == count + 1
            assert cause in (await admin_view(first))["file_error"]
            assert await sum_of(first, "thinkserve_tenants_file_ok") == 0

        await deployment.cluster.start_controller()
        second = await deployment.add_gateway("b")
        for rig in (first, second):
            replies = [await complete(rig, name) for name in ("search", "other")]
            assert [each.status_code for each in replies] == [200, 401]

        path.write_text("{}")
        for rig in (first, second):
            await rig.tenancy.file.check()
            assert (
                await rig.http.get("/v1/models", headers=headers_of("search"))
            ).status_code == 401
        assert await sum_of(first, "thinkserve_tenants_file_ok") == 2


async def test_kubernetes_swap_of_a_link_is_seen(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        write_tenants(tmp_path / name / "tenants.yaml", **{name: {}})
        (tmp_path / f"to-{name}").symlink_to(name)
    (tmp_path / "tenants.yaml").symlink_to("..data/tenants.yaml")
    seen = []
    file = watched_file.WatchedFile(str(tmp_path / "tenants.yaml"), seen.extend, SimpleNamespace())
    for name in ("old", "new"):
        (tmp_path / f"to-{name}").replace(tmp_path / "..data")
        await file.check()
        await file.check()
    assert seen == ["old", "new"]


async def test_with_one_key_there_are_no_tenants():
    async with gateway(api_key=[key_of("a")]) as rig:
        assert (await complete(rig, "a")).is_success
        assert await admin_view(rig) == {"tenants": {}}
        assert "thinkserve_tenant" not in (await rig.http.get("/metrics")).text
