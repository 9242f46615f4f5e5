"""Spec files of kind `dinov3` and `tarflow`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from rope_export.core.errors import RequestError
from rope_export.core.layouts import Layout, Pairing
from rope_export.core.rope import GridScale, Rope
from rope_export.core.schedules import Fixed, Floats, dinov3_periods, frozen, ladder
from rope_export.sources.validation import MAX_HEAD_DIM, Document, Factor, Heads, Theta, Whole
from rope_export.sources.variant import Variant


class DinoSpec(Document):
    misplaced: ClassVar[Mapping[str, str]] = {
        "dtype": "Remove it and pass --dtype.",
        "device": "Remove it and pass --provider.",
    }
    kind: Literal["dinov3"]
    embed_dim: Annotated[Whole, Field(ge=4)]
    num_heads: Heads
    base: Theta | None = None
    min_period: Factor | None = None
    max_period: Factor | None = None
    normalize_coords: Literal["min", "max", "separate"] = "separate"
    shift_coords: Annotated[float, Field(ge=0)] | None = None
    jitter_coords: Factor | None = None
    rescale_coords: Factor | None = None
    prefix_tokens: Annotated[Whole, Field(ge=0, le=4096)] = 0


class TarflowSpec(Document):
    kind: Literal["tarflow"]
    dim: Annotated[Whole, Field(ge=2, le=MAX_HEAD_DIM // 2, multiple_of=2)]
    pt_seq_len: Annotated[Whole, Field(ge=1, le=4096)] | None = None
    theta: Theta = 10000.0


def dinov3_variants(table: Mapping[str, Any]) -> list[Variant]:
    given = DinoSpec.parse(table)
    if given.embed_dim % (4 * given.num_heads) or given.embed_dim > MAX_HEAD_DIM * given.num_heads:
        raise RequestError(
            f"embed_dim = {given.embed_dim} does not suit num_heads = {given.num_heads}.",
            f"Make it a multiple of {4 * given.num_heads}, with at most {MAX_HEAD_DIM} channels a head.",
        )
    ranged = given.min_period is not None or given.max_period is not None
    spec = given if ranged or given.base else given.model_copy(update={"base": 100.0})
    try:
        periods = dinov3_periods(
            spec.embed_dim // spec.num_heads // 4, spec.base, spec.min_period, spec.max_period
        )
    except ValueError as error:
        raise RequestError(
            f"base = {spec.base}, min_period = {spec.min_period} and max_period = {spec.max_period} "
            "do not select one setting of the periods.",
            "Give base alone, or min_period with max_period and no base.",
        ) from error
    notes = [
        f"{key} applies in training only, so no graph holds it."
        for key in ("shift_coords", "jitter_coords", "rescale_coords")
        if key in table
    ]
    if ranged and spec.base:
        notes.append("With base set, a lone min_period or max_period has no effect.")
    rope = _grid_rope(2 * math.pi / periods, "half", GridScale(spec.normalize_coords))
    resolved = spec.model_dump(exclude_none=True)
    return [
        Variant(
            rope,
            resolved,
            tuple(key for key in resolved if key not in table),
            part="vision",
            notes=tuple(notes),
            heads=spec.num_heads,
            kv_heads=spec.num_heads,
            prefix_tokens=spec.prefix_tokens,
        )
    ]


def tarflow_variants(table: Mapping[str, Any]) -> list[Variant]:
    spec = TarflowSpec.parse(table)
    scale = GridScale() if spec.pt_seq_len is None else GridScale("area", spec.pt_seq_len)
    rope = _grid_rope(ladder(spec.theta, spec.dim // 2), "adjacent", scale)
    resolved = spec.model_dump(exclude_none=True)
    return [Variant(rope, resolved, tuple(key for key in resolved if key not in table), part="vision")]


def _grid_rope(per_axis: Floats, pairing: Pairing, scale: GridScale) -> Rope:
    count = len(per_axis)
    schedule = Fixed(frozen(np.concatenate([per_axis, per_axis])))
    layout = Layout(4 * count, 2 * count, pairing)
    return Rope("grid", schedule, (0,) * count + (1,) * count, layout, grid_scale=scale)
