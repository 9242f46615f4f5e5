"""Reads spec files of kind `dinov3` and `tarflow`, whose RoPEs take their positions from an image's grid."""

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

DINOV3_BASE = 100.0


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
    # As a checkpoint holds them. They take the place of the three above.
    periods: list[Factor] | None = None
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
    spec = DinoSpec.parse(table)
    if spec.embed_dim % (4 * spec.num_heads) or spec.embed_dim > MAX_HEAD_DIM * spec.num_heads:
        raise RequestError(
            f"embed_dim = {spec.embed_dim} does not suit num_heads = {spec.num_heads}.",
            f"Make it a multiple of {4 * spec.num_heads}, with at most {MAX_HEAD_DIM} channels a head.",
        )

    has_period_range = spec.min_period is not None or spec.max_period is not None
    if not has_period_range and not spec.base and spec.periods is None:
        spec = spec.model_copy(update={"base": DINOV3_BASE})
    periods = _periods(spec)

    notes = [
        f"{key} applies in training only, so no graph holds it."
        for key in ("shift_coords", "jitter_coords", "rescale_coords")
        if key in table
    ]
    if has_period_range and spec.base:
        notes.append("With base set, a lone min_period or max_period has no effect.")

    rope = _grid_rope(2 * math.pi / periods, "half", GridScale(spec.normalize_coords))
    resolved = spec.model_dump(exclude_none=True)
    variant = Variant(
        rope,
        spec=resolved,
        defaults=tuple(key for key in resolved if key not in table),
        part="vision",
        notes=tuple(notes),
        heads=spec.num_heads,
        kv_heads=spec.num_heads,
        prefix_tokens=spec.prefix_tokens,
    )
    return [variant]


def _periods(spec: DinoSpec) -> Floats:
    pairs_per_axis = spec.embed_dim // spec.num_heads // 4
    if spec.periods is not None:
        if len(spec.periods) != pairs_per_axis or spec.base or spec.min_period or spec.max_period:
            raise RequestError(
                f"periods must list {pairs_per_axis} numbers, and be the only setting of them.",
                "Give a quarter as many as a head has channels, and no base, min_period or max_period.",
            )
        return np.array(spec.periods)
    try:
        return dinov3_periods(pairs_per_axis, spec.base, spec.min_period, spec.max_period)
    except ValueError as error:
        raise RequestError(
            f"base = {spec.base}, min_period = {spec.min_period} and max_period = {spec.max_period} "
            "do not select one setting of the periods.",
            "Give base alone, or min_period with max_period and no base.",
        ) from error


def tarflow_variants(table: Mapping[str, Any]) -> list[Variant]:
    spec = TarflowSpec.parse(table)
    scale = GridScale() if spec.pt_seq_len is None else GridScale("area", spec.pt_seq_len)
    rope = _grid_rope(ladder(spec.theta, spec.dim // 2), "adjacent", scale)
    resolved = spec.model_dump(exclude_none=True)
    defaults = tuple(key for key in resolved if key not in table)
    return [Variant(rope, resolved, defaults, part="vision")]


def _grid_rope(axis_frequencies: Floats, pairing: Pairing, scale: GridScale) -> Rope:
    """Return a RoPE with these frequencies for the rows, and then the same for the columns."""
    pairs_per_axis = len(axis_frequencies)
    schedule = Fixed(frozen(np.concatenate([axis_frequencies, axis_frequencies])))
    layout = Layout(4 * pairs_per_axis, 2 * pairs_per_axis, pairing)
    axes = (0,) * pairs_per_axis + (1,) * pairs_per_axis
    return Rope("grid", schedule, axes, layout, grid_scale=scale)
