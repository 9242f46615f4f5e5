"""The table of model families: what a `model_type` says and a config.json does not."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from rope_export.errors import UnsupportedError, brief, nearest
from rope_export.variants.layouts import AxialOrder, Bands, Pairing


@dataclass(frozen=True)
class Family:
    """One group of models/families.toml, which describes the fields."""

    name: str = "llama"
    pairing: Pairing = "half"
    reversed: bool = False
    trailing: bool = False
    bands: Bands | None = None
    sections: list[int] | None = None
    axial: AxialOrder | None = None
    partial: bool = False
    latent: bool = False
    reader: Literal["parameters", "gptj", "dinov3"] = "parameters"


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
    """The family of a model type. A model with several parts stands for its text or vision part."""
    suffixes = ("_vision", "_vision_model", "") if axial else ("", "_text")
    for name in (model_type + suffix for suffix in suffixes):
        if name in families():
            return families()[name]
    if model_type in refusals():
        raise UnsupportedError(
            f"model_type = {model_type!r} is not supported: {refusals()[model_type]}.",
            "If a plain rotation is close enough for your use, describe it in a spec file.",
        )
    match = nearest(model_type, families())
    raise UnsupportedError(
        f"model_type = {brief(model_type)} is not in the family table, so its channel layout is unknown.",
        (f"Did you mean {match!r}? Otherwise describe" if match else "Describe")
        + " its RoPE in a spec file, with the model_type of a family that has the same layout.",
    )
