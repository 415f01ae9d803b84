"""How many bits a checkpoint's quantization leaves each weight, with its scales."""

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

_SCALE_BITS = 16
_FIXED_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4.25, "nvfp4": 4.5}
_LISTS_OF_EXEMPT = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")


class Quantization(NamedTuple):
    bits: float
    exempt: tuple[str, ...] = ()
    """The modules that keep the model's dtype: parts of names, globs, or `re:` and a pattern."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Read a `quantization_config`. Raises a `ValueError` if it does not tell the size."""
        exempt = tuple(name for key in _LISTS_OF_EXEMPT for name in config.get(key) or ())
        method = str(config.get("quant_algo") or config.get("quant_method")).lower()
        if method in _FIXED_BITS:
            return cls(_FIXED_BITS[method], exempt)
        groups = (config.get("config_groups") or {}).values()
        if sizes := [_bits(each["weights"], "num_bits") for each in groups if each.get("weights")]:
            return cls(max(sizes), exempt)
        if config.get("bits"):
            return cls(_bits(config | {"symmetric": False}, "bits"), exempt)
        raise ValueError(f"The quantization {method} does not state its bits.")

    def covers(self, name: str) -> bool:
        return not any(_matches(name.removesuffix(".weight"), each) for each in self.exempt)


def _bits(scheme: dict[str, Any], key: str) -> float:
    """Each group of weights shares a scale, and a zero point unless it is symmetric."""
    bits, group = scheme[key], scheme.get("group_size") or 0
    scale = 8 if scheme.get("type") == "float" else _SCALE_BITS
    zero_point = 0 if scheme.get("symmetric", True) else bits
    return bits + ((scale + zero_point) / group if group > 0 else 0)


def _matches(module: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")
