"""Settings and plans, as a start makes them."""

from deployments.problems import Problems
from deployments.settings import load
from deployments.settings.models import load_server
from deployments.settings.plan import draft_plan
from thinkserve.cli import parse_arguments
from thinkserve.commands.serve import settings_from


def served(*words):
    """The settings of `thinkserve serve WORDS`."""
    return load(settings_from(parse_arguments(["serve", *words])))


def each_model(args):
    """Each model's settings by its name, which is "" if there is no `models` section."""
    problems = Problems()
    server = load_server(args, problems)
    problems.refuse()
    return server.models or {"": server.settings}


def checked_plan(settings, is_local=False, name=""):
    problems = Problems()
    plan = draft_plan(settings, is_local, problems, may_use_deep_ep=True, name=name)
    problems.refuse()
    return plan
