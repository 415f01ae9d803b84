"""Which changes to a model's adapters are allowed, and what they leave.

Where vLLM refuses the same call, the words are its own, as clients may look for them.
"""

import time
from collections.abc import Container, Iterable

from deployments.controller.adapters.service import (
    Adapter,
    AdapterSetup,
    LiveAdapters,
    Overrides,
    Refusal,
)

MAX_ADAPTERS = 256
"""For each model. A new rank loads them all before it serves."""
MAX_NAME_LENGTH, MAX_PATH_LENGTH = 128, 1024


def refusal_to_load(
    adapter: Adapter, in_place: bool, live: LiveAdapters, setup: AdapterSetup
) -> Refusal | None:
    name, path = adapter.name, adapter.path
    if not name or not path:
        return Refusal(400, "Both 'lora_name' and 'lora_path' must be provided.")
    limits = ("lora_name", name, MAX_NAME_LENGTH), ("lora_path", path, MAX_PATH_LENGTH)
    for field, text, limit in limits:
        if len(text) > limit or not text.isprintable():
            return Refusal(400, f"'{field}' must be at most {limit} printable characters.")
    if name in setup.served_names:
        return conflict(name, "a served base model")
    if not setup.base:
        return Refusal(400, "This model takes no adapters. Deploy it with engine.enable_lora.")
    if name in live.names and not in_place:
        return Refusal(
            400,
            f"The lora adapter '{name}' has already been loaded. "
            "If you want to load the adapter in place, set 'load_inplace' to True.",
        )
    if name not in live.loaded and len(live.loaded) >= MAX_ADAPTERS:
        return Refusal(400, f"A model takes at most {MAX_ADAPTERS} adapters. Unload one first.")
    return None


def conflict(name: str, other: str) -> Refusal:
    return Refusal(400, f"The lora adapter '{name}' conflicts with {other}.")


def refusal_to_unload(name: str, live: LiveAdapters) -> Refusal | None:
    if not name:
        return Refusal(400, "'lora_name' needs to be provided to unload a LoRA adapter.")
    if not any(name in each.names for each in live.deploys):
        message = f"The lora adapter '{name[:MAX_NAME_LENGTH]}' cannot be found."
        return Refusal(404, message, "NotFoundError")
    return None


def changed(live: LiveAdapters, name: str, adapter: Adapter | None) -> LiveAdapters:
    """`live`, with `name` standing for `adapter`, or for nothing."""

    def change(each: Overrides) -> Overrides:
        each = _without(each, {name})
        loaded = each.loaded | ({name: adapter} if adapter else {})
        hidden = each.hidden | ({name: each.modules[name]} if name in each.modules else {})
        return each.model_copy(update={"loaded": loaded, "hidden": hidden})

    return _next_version(live, map(change, live.deploys))


def overrides_for(setup: AdapterSetup, live: LiveAdapters) -> Overrides:
    """What is left of `live` under `setup`.

    As with other live values, a change lasts until a redeploy changes what it had overridden.
    """
    of_same_base = [each for each in live.deploys if each.base == setup.base]
    hidden = {
        name: path
        for each in of_same_base
        for name, path in each.hidden.items()
        if setup.modules.get(name) == path
    }
    loaded = {
        name: adapter
        for each in of_same_base
        for name, adapter in each.loaded.items()
        if name in hidden or name not in setup.modules
    }
    return Overrides(base=setup.base, modules=setup.modules, loaded=loaded, hidden=hidden)


def redeployed(live: LiveAdapters, setup: AdapterSetup, taken: Container[str]) -> LiveAdapters:
    """`live`, with `setup` as its newest deploy. `taken` are names that it may no longer use."""
    if live.is_for(setup) and not any(name in taken for name in live.loaded_in_any):
        return live
    deploys = overrides_for(setup, live), *(each for each in live.deploys if not each.is_for(setup))
    return _next_version(live, (_without(each, taken) for each in deploys))


def newest_only(live: LiveAdapters) -> LiveAdapters:
    """The next version of `live`, without the earlier deploys."""
    return _next_version(live, [live])


def _without(overrides: Overrides, names: Container[str]) -> Overrides:
    loaded = {name: each for name, each in overrides.loaded.items() if name not in names}
    return Overrides(
        base=overrides.base, modules=overrides.modules, loaded=loaded, hidden=overrides.hidden
    )


def _next_version(live: LiveAdapters, deploys: Iterable[Overrides]) -> LiveAdapters:
    newest, *earlier = deploys
    # A Gateway may have missed that the model was removed, and still hold an earlier version.
    version = live.version + 1 if live.version else time.time_ns()
    return LiveAdapters.model_validate(dict(newest) | {"version": version, "earlier": earlier})
