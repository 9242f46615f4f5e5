"""Which positions a file gives its tokens, where its frequencies are the model's and its tables are not."""

from collections.abc import Iterator

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.schedules import Floats
from rope_export.detect.tables.sampling import Sample
from rope_export.verification.rope.expectation import Expectation

AXIS_NAMES = {2: ("height", "width"), 3: ("time", "height", "width")}


def named_fault(sample: Sample, expected: Expectation, first: int) -> str | None:
    """One of the usual ones, if it gives the whole sample. `first` is the lowest position that is wrong."""
    wanted = expected.coordinates(sample.step)
    frequencies = expected.frequencies(sample.step.length)
    for text, given in _usual_faults(sample, wanted, first):
        if not np.array_equal(given, wanted) and expected.holds(sample.phasors, given, frequencies):
            return text
    return None


def _usual_faults(sample: Sample, wanted: Floats, first: int) -> Iterator[tuple[str, Floats]]:
    step = sample.step
    if step.size.grid:
        return
    if step.positions is not None:
        index = np.broadcast_to(np.arange(step.past, step.total), wanted.shape).astype(np.float64)
        yield "the file counts its tokens, and does not heed the positions that it is given", index
        yield "the file gives every row of a batch the positions of the first", wanted[:, :1]
        yield (
            "the file counts on from the first position that it is given",
            wanted[..., :1] + index - step.past,
        )
    yield (
        f"after a past, the file's positions start again at 0, and the model's follow on from {step.past:,}",
        wanted - step.past,
    )
    yield f"the file's positions wrap around at {first:,}", wanted % max(first, 1)
    yield f"the file's positions stop at {first - 1:,}", np.minimum(wanted, first - 1)
    for dtype in (FP16, BF16):
        yield (
            f"the file's positions are rounded to {dtype.name}",
            wanted.astype(dtype.numpy).astype(np.float64),
        )


def decoded(sample: Sample, expected: Expectation) -> Floats | None:
    """`[axes, batch, tokens]`: positions at which the model has the file's tables, if there are any."""
    wanted = expected.coordinates(sample.step)
    frequencies = expected.frequencies(sample.step.length)
    wanted = np.broadcast_to(wanted, np.broadcast_shapes(wanted.shape, (1, *sample.phasors.shape[:2])))
    for start in (wanted, 0 * wanted):
        positions = start.copy()
        # From the slowest pair up, each one settles the whole turns of the next.
        for pair in (each for each in np.argsort(np.abs(frequencies)) if frequencies[each]):
            on_axis = positions[expected.axes[pair]]
            on_axis += (
                np.angle(sample.phasors[..., pair] * np.exp(-1j * frequencies[pair] * on_axis))
                / frequencies[pair]
            )
        for guess in (positions.round(), positions):
            if np.isfinite(guess).all() and _roughly_holds(sample, expected, guess, frequencies):
                return guess
    return None


def _roughly_holds(sample: Sample, expected: Expectation, positions: Floats, frequencies: Floats) -> bool:
    errors, budgets = expected.errors(sample.phasors, positions, frequencies)
    return bool((errors <= 2 * budgets).all())


def token_fault(sample: Sample, expected: Expectation, given: Floats, row: int, token: int) -> str:
    wanted = expected.coordinates(sample.step)
    ours = given[:, row, token]
    theirs = wanted[:, min(row, wanted.shape[1] - 1), token]
    axis = int(np.argmax(np.abs(ours - theirs)))
    size = sample.step.size
    if size.grid is None or sample.step.positions is not None:
        name = f"{AXIS_NAMES[len(ours)][axis]} " if len(ours) > 1 else ""
        return f"the file gives {name}position {ours[axis]:,.6g} where the model gives {theirs[axis]:,.0f}"
    if token < size.prefix:
        return "the file rotates a prefix token"
    line = ("row", "column")[axis]
    index = divmod(token - size.prefix, size.grid[1])[axis]
    return f"the file puts {line} {index} at {ours[axis]:.4g}, and the model at {theirs[axis]:.4g}"


def axes_fault(own: np.ndarray, wanted: np.ndarray, count: int) -> str:
    names = AXIS_NAMES[count]
    if missing := sorted(set(wanted.tolist()) - set(own.tolist())):
        return f"the file does not heed the {' or '.join(names[axis] for axis in missing)} of a position"
    pair = int(np.argmax(own != wanted))
    return (
        f"pair {pair} follows the {names[own[pair]]} in the file, and the {names[wanted[pair]]} in the model"
    )
