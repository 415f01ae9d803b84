"""Make a policy package look installed, here and in subprocesses, without touching the venv."""

import tomllib
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "shortest_first_policy"


def install_example(site, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(site, monkeypatch, project["entry-points"])
    _add_to_path(EXAMPLE, monkeypatch)


def install(site, monkeypatch, entry_points):
    info = site / "policies-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: policies\nVersion: 0\n")
    lines = []
    for group, entries in entry_points.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    _add_to_path(site, monkeypatch)


def _add_to_path(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
