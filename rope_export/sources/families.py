"""Reads the table of model families, which holds what a `model_type` implies and a config.json does not say.

A family is a group of model types that rotate in the same way.
"""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from rope_export.core.errors import UnsupportedError, brief, nearest
from rope_export.core.layouts import AxialOrder, Bands, Pairing

# No spec is suggested. A refused config does not settle the RoPE, and `verify` would pass a wrong guess.
START_FROM_SPEC = "You can also describe the RoPE in a spec file, with the values from the model's own code."


@dataclass(frozen=True)
class Family:
    """One group of models/families.toml, which describes the fields."""

    name: str = "llama"
    pairing: Pairing = "half"
    reversed: bool = False
    bands: Bands | None = None
    sections: list[int] | None = None
    axial: AxialOrder | None = None
    partial: bool = False
    latent: bool = False
    switch: str | None = None
    reader: Literal["parameters", "hunyuan", "gptj", "dinov3", "sam3"] = "parameters"
    driver: str = "positions"

    @property
    def reads_parameters(self) -> bool:
        """Whether the model takes its settings from the config's rope_parameters."""
        return self.reader in ("parameters", "hunyuan", "sam3")

    @property
    def axis_count(self) -> int:
        """The number of coordinates in a token's position."""
        if self.bands or self.axial == "thw":
            return 3
        if self.axial or self.reader == "dinov3":
            return 2
        return 1

    def is_switched_off(self, config: Any) -> bool:
        """Tell whether the config turns the family's pairing off, which selects half-split pairs."""
        if not self.switch:
            return False
        return not getattr(config, self.switch)


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files("rope_export.models").joinpath("families.toml").read_text("utf-8"))


@cache
def families() -> dict[str, Family]:
    """Return the family of each supported model type."""
    by_model_type = {}
    for name, group in _table()["family"].items():
        fields = {key: value for key, value in group.items() if key != "model_types"}
        for model_type in group["model_types"]:
            by_model_type[model_type] = Family(name, **fields)
    return by_model_type


@cache
def refusals() -> dict[str, str]:
    """Return the reason for each model type that is known and not supported."""
    reasons = {}
    for group in _table()["refused"]:
        for model_type in group["model_types"]:
            reasons[model_type] = group["reason"]
    return reasons


def family_of(model_type: str, axial: bool = False) -> Family:
    """Return the family that a spec file's model_type names.

    A model with several parts stands for its vision part if the RoPE is axial, and else for its text part.
    """
    suffixes = ("_vision", "_vision_model", "") if axial else ("", "_text")
    for suffix in suffixes:
        if model_type + suffix in families():
            return part_family(model_type + suffix)
    return part_family(model_type)


def part_family(model_type: str) -> Family:
    """Return the family of exactly this model type.

    Raises:
        UnsupportedError: The table refuses the type, or does not have it.
    """
    if model_type in families():
        return families()[model_type]
    if model_type in refusals():
        raise UnsupportedError(
            f"model_type = {model_type!r} is refused: {refusals()[model_type]}.", START_FROM_SPEC
        )
    raise _unknown_type_error(model_type, "is not in the family table, so its channel layout is unknown")


def unknown_model_type(model_type: str, remote: bool) -> UnsupportedError:
    """Return the error for a type that transformers lacks. `remote` means that its config names code."""
    if remote:
        return UnsupportedError(
            f"model_type = {brief(model_type)} needs the model's remote code, which is never run.",
            START_FROM_SPEC,
        )
    return _unknown_type_error(model_type, "is unknown to the installed transformers")


def _unknown_type_error(model_type: str, problem: str) -> UnsupportedError:
    match = nearest(model_type, families())
    return UnsupportedError(
        f"model_type = {brief(model_type)} {problem}.",
        f"The nearest known is {match!r}. {START_FROM_SPEC}" if match else START_FROM_SPEC,
    )
