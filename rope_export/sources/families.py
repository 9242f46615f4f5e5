"""The table of model families: what a `model_type` says and a config.json does not."""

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
        return self.reader in ("parameters", "hunyuan", "sam3")

    @property
    def axis_count(self) -> int:
        if self.bands or self.axial == "thw":
            return 3
        return 2 if self.axial or self.reader == "dinov3" else 1


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(files("rope_export.models").joinpath("families.toml").read_text("utf-8"))


@cache
def families() -> dict[str, Family]:
    return {
        model_type: Family(name, **{key: value for key, value in group.items() if key != "model_types"})
        for name, group in _table()["family"].items()
        for model_type in group["model_types"]
    }


@cache
def refusals() -> dict[str, str]:
    return {name: group["reason"] for group in _table()["refused"] for name in group["model_types"]}


def family_of(model_type: str, axial: bool = False) -> Family:
    """In a spec file, a model with several parts stands for its text or its vision part."""
    suffixes = ("_vision", "_vision_model", "") if axial else ("", "_text")
    known = [model_type + suffix for suffix in suffixes if model_type + suffix in families()]
    return part_family(known[0] if known else model_type)


def part_family(model_type: str) -> Family:
    if model_type in families():
        return families()[model_type]
    if model_type in refusals():
        raise UnsupportedError(
            f"model_type = {model_type!r} is refused: {refusals()[model_type]}.", START_FROM_SPEC
        )
    raise _unknown(model_type, "is not in the family table, so its channel layout is unknown")


def unknown_model_type(model_type: str, remote: bool) -> UnsupportedError:
    if remote:
        return UnsupportedError(
            f"model_type = {brief(model_type)} needs the model's remote code, which is never run.",
            START_FROM_SPEC,
        )
    return _unknown(model_type, "is unknown to the installed transformers")


def _unknown(model_type: str, problem: str) -> UnsupportedError:
    match = nearest(model_type, families())
    return UnsupportedError(
        f"model_type = {brief(model_type)} {problem}.",
        f"The nearest known is {match!r}. {START_FROM_SPEC}" if match else START_FROM_SPEC,
    )
