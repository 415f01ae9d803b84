"""Which changes to a model's adapters are allowed, and what they leave.

Where vLLM refuses the same call, the words are its own, as clients may look for them.
"""

import time
from collections.abc import Container

from deployments.controller.adapters.service import Adapter, AdapterSetup, LiveAdapters, Refusal

MAX_ADAPTERS = 256
"""For each model. A new rank loads them all before it serves."""
MAX_NAME_LENGTH, MAX_PATH_LENGTH = 128, 1024


def names_in(live: LiveAdapters, setup: AdapterSetup) -> set[str]:
    return live.loaded.keys() | (setup.modules.keys() - live.hidden.keys())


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
    if name in names_in(live, setup) and not in_place:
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


def refusal_to_unload(name: str, live: LiveAdapters, setup: AdapterSetup) -> Refusal | None:
    if not name:
        return Refusal(400, "'lora_name' needs to be provided to unload a LoRA adapter.")
    if name not in names_in(live, setup):
        message = f"The lora adapter '{name[:MAX_NAME_LENGTH]}' cannot be found."
        return Refusal(404, message, "NotFoundError")
    return None


def changed(
    live: LiveAdapters, setup: AdapterSetup, name: str, adapter: Adapter | None
) -> LiveAdapters:
    """`live`, with `name` standing for `adapter`, or for nothing."""
    loaded = {each: kept for each, kept in live.loaded.items() if each != name}
    hidden = {name: setup.modules[name]} if name in setup.modules else {}
    return LiveAdapters(
        # A Gateway may have missed that the model was removed, and still hold an earlier version.
        version=live.version + 1 if live.version else time.time_ns(),
        base=setup.base,
        loaded=loaded | ({name: adapter} if adapter else {}),
        hidden=live.hidden | hidden,
    )


def redeployed(live: LiveAdapters, setup: AdapterSetup, taken: Container[str]) -> LiveAdapters:
    """What is left of `live` under `setup`. `taken` are the names that it may no longer use.

    As with other live values, a change lasts until a redeploy changes what it had overridden.
    """
    is_same_base = live.base == setup.base
    hidden = {
        name: path
        for name, path in live.hidden.items()
        if is_same_base and setup.modules.get(name) == path
    }
    loaded = {
        name: adapter
        for name, adapter in live.loaded.items()
        if is_same_base and name not in taken and (name in hidden or name not in setup.modules)
    }
    if (loaded, hidden) == (live.loaded, live.hidden) and (is_same_base or not live.version):
        return live
    return LiveAdapters(version=live.version + 1, base=setup.base, loaded=loaded, hidden=hidden)
