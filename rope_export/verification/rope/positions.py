"""Works out which positions a file uses, where its frequencies are the model's and its tables are not."""

from collections.abc import Iterator

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.schedules import Floats
from rope_export.detect.tables.sampling import Sample
from rope_export.verification.rope.expectation import Expectation

AXIS_NAMES = {2: ("height", "width"), 3: ("time", "height", "width")}


def named_fault(sample: Sample, expected: Expectation, first_wrong: int) -> str | None:
    """Describe the usual fault that gives the whole sample, if one does.

    `first_wrong` is the lowest position that is wrong.
    """
    wanted = expected.coordinates(sample.step)
    frequencies = expected.frequencies(sample.step.length)
    for text, faulty in _usual_faults(sample, wanted, first_wrong):
        if not np.array_equal(faulty, wanted) and expected.holds(sample.phasors, faulty, frequencies):
            return text
    return None


def _usual_faults(sample: Sample, wanted: Floats, first_wrong: int) -> Iterator[tuple[str, Floats]]:
    """Yield the description of each usual fault, with the positions that it would give."""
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
    yield f"the file's positions wrap around at {first_wrong:,}", wanted % max(first_wrong, 1)
    yield f"the file's positions stop at {first_wrong - 1:,}", np.minimum(wanted, first_wrong - 1)
    for dtype in (FP16, BF16):
        yield (
            f"the file's positions are rounded to {dtype.name}",
            wanted.astype(dtype.numpy).astype(np.float64),
        )


def decode_positions(sample: Sample, expected: Expectation) -> Floats | None:
    """Return positions `[axes, batch, tokens]` at which the model has the file's tables, if any do."""
    wanted = expected.coordinates(sample.step)
    frequencies = expected.frequencies(sample.step.length)
    wanted = np.broadcast_to(wanted, np.broadcast_shapes(wanted.shape, (1, *sample.phasors.shape[:2])))

    for start in (wanted, 0 * wanted):
        positions = _refined_positions(start, sample.phasors, expected.axes, frequencies)
        for guess in (positions.round(), positions):
            if np.isfinite(guess).all() and _roughly_holds(sample, expected, guess, frequencies):
                return guess
    return None


def _refined_positions(start: Floats, phasors: np.ndarray, axes: np.ndarray, frequencies: Floats) -> Floats:
    """Return a first guess at the positions, corrected by the angle that each pair leaves over."""
    positions = start.copy()
    # From the slowest pair up, each one settles the whole turns of the next.
    for pair in np.argsort(np.abs(frequencies)):
        frequency = frequencies[pair]
        if frequency:
            axis = axes[pair]
            residual_angles = np.angle(phasors[..., pair] * np.exp(-1j * frequency * positions[axis]))
            positions[axis] += residual_angles / frequency
    return positions


def _roughly_holds(sample: Sample, expected: Expectation, positions: Floats, frequencies: Floats) -> bool:
    errors, budgets = expected.errors(sample.phasors, positions, frequencies)
    return bool((errors <= 2 * budgets).all())


def token_fault(sample: Sample, expected: Expectation, file_positions: Floats, row: int, token: int) -> str:
    """Describe the position that the file gives one token, on the axis where it is furthest off."""
    wanted = expected.coordinates(sample.step)
    in_file = file_positions[:, row, token]
    in_model = wanted[:, min(row, wanted.shape[1] - 1), token]
    axis = int(np.argmax(np.abs(in_file - in_model)))

    size = sample.step.size
    if size.grid is None or sample.step.positions is not None:
        name = f"{AXIS_NAMES[len(in_file)][axis]} " if len(in_file) > 1 else ""
        return (
            f"the file gives {name}position {in_file[axis]:,.6g} where the model gives {in_model[axis]:,.0f}"
        )
    if token < size.prefix:
        return "the file rotates a prefix token"
    line = ("row", "column")[axis]
    index = divmod(token - size.prefix, size.grid[1])[axis]
    return f"the file puts {line} {index} at {in_file[axis]:.4g}, and the model at {in_model[axis]:.4g}"


def axes_fault(file_axes: np.ndarray, model_axes: np.ndarray, axis_count: int) -> str:
    """Describe how the axes that the file's pairs turn by differ from the model's."""
    names = AXIS_NAMES[axis_count]
    if missing := sorted(set(model_axes.tolist()) - set(file_axes.tolist())):
        return f"the file does not heed the {' or '.join(names[axis] for axis in missing)} of a position"

    pair = int(np.argmax(file_axes != model_axes))
    in_file = names[file_axes[pair]]
    in_model = names[model_axes[pair]]
    return f"pair {pair} follows the {in_file} in the file, and the {in_model} in the model"
