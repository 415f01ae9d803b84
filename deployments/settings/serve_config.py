"""Our application's settings in a Serve config, or in a RayService manifest that holds one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from ray.serve.schema import ServeDeploySchema

from deployments import yaml_file
from deployments.problems import Problems, SettingsError, reason_in
from deployments.settings import flattened
from deployments.settings.model_names import is_of_models

_OUR_APPLICATION = ("deployments:app", "deployments.app")


class ServeConfig(NamedTuple):
    args: dict[str, Any]
    variables: dict[str, str]
    """The environment that the file gives the engines."""
    is_manifest: bool
    overrides_deployments: bool

    def under(self, flags: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
        """The file's settings, overridden by those of the command line."""
        models = {key: value for key, value in self.args.items() if is_of_models(key)}
        beside = {key: value for key, value in self.args.items() if key not in models}
        own, given = flattened(beside, problems) | models, flattened(flags, problems)
        if "engine.model" in given:
            own.pop("model", None)
        return {name: value for name, value in own.items() if name not in given} | given


def read(path: str) -> ServeConfig | None:
    """None if the file is YAML of another kind. A `SettingsError` names any fault."""
    try:
        documents = [it for it in yaml_file.typed(yaml_file.read_all(path)) if isinstance(it, dict)]
        if services := [each for each in documents if each.get("kind") == "RayService"]:
            return _from_manifest(_only(services, "RayService", path), path)
        if configs := [each for each in documents if "applications" in each]:
            return _from_config(_only(configs, "Serve config", path), path)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return None


def _from_manifest(service: dict[str, Any], path: str) -> ServeConfig:
    text = _at(service, "spec", "serveConfigV2")
    if not isinstance(text, str):
        raise ValueError(f"{path} has no spec.serveConfigV2. Give an overlay that sets one.")
    where = f"serveConfigV2 of {path}"
    documents = yaml_file.typed(yaml_file.parse_all(text.encode(), where))
    config = _from_config(_only(documents, "Serve config", where), where)
    variables = {
        str(_at(variable, "name")): str(variable["value"])
        for group in _items(service, "spec", "rayClusterConfig", "workerGroupSpecs")
        for container in _items(group, "template", "spec", "containers")
        for variable in _items(container, "env")
        if _at(variable, "value") is not None
    }
    return config._replace(variables=variables | config.variables, is_manifest=True)


def _from_config(document: Any, where: str) -> ServeConfig:
    try:
        applications = ServeDeploySchema.model_validate(document).applications
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, it['loc']))}: {reason_in(it)}" for it in error.errors())
        raise ValueError(f"{where} is not a valid Serve config. {'; '.join(faults)}") from None
    except (TypeError, AttributeError) as error:  # Some of Serve's validators assume a mapping.
        raise ValueError(f"{where} is not a valid Serve config: {error}") from None
    ours = [each for each in applications if each.import_path in _OUR_APPLICATION]
    application = _only(ours, "application with import_path deployments:app", where)
    variables = application.runtime_env.get("env_vars") or {}
    return ServeConfig(application.args, variables, False, bool(application.deployments))


def _only(found: list[Any], what: str, where: str) -> Any:
    if len(found) != 1:
        raise ValueError(f"{where}: a dry run plans one {what}, and found {len(found)}.")
    return found[0]


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _items(data: Any, *keys: str) -> list[Any]:
    return found if isinstance(found := _at(data, *keys), list) else []
