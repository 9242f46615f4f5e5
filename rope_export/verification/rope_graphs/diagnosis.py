"""Explains a failed comparison, by finding a near neighbour of the RoPE that would have matched."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import numpy as np

from rope_export.core.float64 import angles_of, phasors_of, rotate
from rope_export.core.layouts import Pairing, mrope_axes
from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed, Floats, frozen

# This gives a hint, never a verdict. It is loose enough for bf16, and far below what a wrong layout gives.
MATCHES_WITHIN = 0.02


def what_would_match(rope: Rope, coordinates: Floats, length: int, x: np.ndarray, rotated: np.ndarray) -> str:
    """Return a sentence on the changes to `rope` under which `x` becomes `rotated`, or an empty string.

    Args:
        rope: The RoPE that was expected.
        coordinates: The positions of the tokens, `[axes, batch or 1, tokens]`.
        length: The length that decides the frequencies.
        x: The values before the rotation.
        rotated: The values that were seen after it.
    """

    def matches(candidate: Rope) -> bool:
        phasors = phasors_of(candidate, angles_of(candidate, coordinates, length))
        error = np.abs(rotate(candidate.layout, x, phasors) - rotated.astype(np.float64))
        return bool(error.max() <= MATCHES_WITHIN * np.abs(x.astype(np.float64)).max())

    if matches(rope):
        return ""
    changes = [change for change, candidate in _neighbours(rope, length) if matches(candidate)]
    return f" It would match with {' or with '.join(changes)}." if changes else ""


def _neighbours(rope: Rope, length: int) -> Iterator[tuple[str, Rope]]:
    """Yield each RoPE that is one common mistake away, after a description of the change."""
    layout = rope.layout
    for pairing in get_args(Pairing):
        if pairing != "half-per-axis" or layout.pairs % 2 == 0:
            yield f"{pairing} pairing", replace(rope, layout=replace(layout, pairing=pairing))

    reversed_schedule = Fixed(frozen(-rope.schedule.at(length)))
    yield "the sign reversed", replace(rope, schedule=reversed_schedule)
    yield "no amplitude", replace(rope, amplitude=1.0)
    short_schedule = Fixed(frozen(rope.schedule.at(1)))
    yield "the frequencies from below the threshold", replace(rope, schedule=short_schedule)

    if rope.axis_count > 1:
        height = rope.axis_count - 2
        width = rope.axis_count - 1
        swap = {height: width, width: height}
        swapped = tuple(swap.get(axis, axis) for axis in rope.axes)
        yield "the height and width axes swapped", replace(rope, axes=swapped)
    if rope.kind == "mrope":
        sections = [rope.axes.count(axis) for axis in range(3)]
        for bands in ("contiguous", "interleaved"):
            yield f"{bands} MRoPE bands", replace(rope, axes=mrope_axes(bands, sections, layout.pairs))
