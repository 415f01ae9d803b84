"""The settings that turn tenants on, from the command line to the plan."""

import pytest

from deployments.gateway.ingress import Greeting
from deployments.local.ready_message import ready_message
from deployments.problems import SettingsError
from deployments.settings import load
from tests.deployments.settings.reading import checked_plan, served
from tests.support.models import tiny_dense
from thinkserve.commands.plan_report import rows, table


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.yaml").write_text("a: {key_sha256: []}\nb: {key_sha256: []}\n")
    return tmp_path / "t.yaml"


def plan_with(is_local=True, **gateway):
    settings = load({"model": tiny_dense(), "device": "cpu", "gateway": gateway})
    return checked_plan(settings, is_local)


def test_flags_args_and_a_config_file_give_the_same_settings(tmp_path):
    (tmp_path / "c.yaml").write_text("gateway-tenants-file: t.yaml\ngateway: {tenant_header: X-T}")
    for settings in (
        served("--gateway-tenants-file", "t.yaml", "--gateway-tenant-header", "X-T"),
        served("--config", "c.yaml"),
        load({"gateway.tenants_file": "t.yaml", "gateway": {"tenant_header": "X-T"}}),
    ):
        assert (settings.gateway.tenants_file, settings.gateway.tenant_header) == ("t.yaml", "X-T")


@pytest.mark.parametrize("path", ["link.yaml", "~/link.yaml"])
def test_a_local_start_gives_the_gateways_a_whole_path_with_its_links(tmp_path, monkeypatch, path):
    tiny_dense()  # It is kept under the real home.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.yaml").symlink_to("t.yaml")
    plan = plan_with(tenants_file=path)
    assert plan.settings.gateway.tenants_file == str(tmp_path / "link.yaml")
    assert f"on: 2 in {tmp_path}/link.yaml, and a request needs a key" in table(rows(plan))


def test_the_plan_of_a_server_with_no_tenants_does_not_mention_them():
    assert "Tenants" not in table(rows(plan_with()))


@pytest.mark.parametrize("is_local", [True, False])
def test_a_broken_file_is_refused(file, is_local):
    file.write_text("a: {key_sha256: [], weight: 0}")
    with pytest.raises(SettingsError, match=r"gateway.tenants_file: .*line 1: tenant a, weight"):
        plan_with(is_local, tenants_file="t.yaml")


def test_only_a_local_start_needs_the_file_where_the_builder_runs():
    assert plan_with(False, tenants_file="~/no.yaml").settings.gateway.tenants_file == "~/no.yaml"
    with pytest.raises(SettingsError, match=r"Cannot read .*no.yaml.*tenants add"):
        plan_with(tenants_file="no.yaml")


def test_a_header_that_carries_keys_cannot_name_tenants():
    with pytest.raises(SettingsError, match="carries keys"):
        plan_with(tenant_header="X-Api-Key")


def test_a_change_to_the_file_redeploys_nothing_and_a_new_path_only_the_gateways(file):
    from ray.serve._private.build_app import build_app

    from deployments.graph import bind

    def versions(**gateway):
        built = build_app(bind([plan_with(**gateway)], ""), name="thinkserve")
        return {each.name: each._deployment_config._own_version for each in built.deployments}

    before = versions(tenants_file="t.yaml")
    file.write_text("{}")
    assert versions(tenants_file="t.yaml") == before
    assert [name for name, version in versions().items() if version != before[name]] == ["Gateway"]


def test_the_ready_message_says_how_to_get_a_key():
    message = ready_message(Greeting("m", "Direct.", False, True, "/a b.yaml"), "http://h/", "", 1)
    assert "OPENAI_API_KEY=$(thinkserve tenants add NAME --file '/a b.yaml')" in message
    assert "Bearer $OPENAI_API_KEY" in message
