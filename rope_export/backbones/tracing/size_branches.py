"""Finds the sizes at which a trace's assumptions fail. There the model takes a branch that no graph holds.

An assumption is a formula in the lengths of the inputs' axes, such as `tokens <= 4096`. Each is evaluated at
all the candidates at once: every length, grid and batch in range, as the columns of one array.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rope_export.backbones.input_axes import AXIS_JOINER, lengths_of
from rope_export.backbones.spellings.mending import Line
from rope_export.core.dtypes import Dims
from rope_export.core.errors import summary
from rope_export.core.position_range import IMAGE_SIDE, MIN_SEQUENCE_POSITIONS
from rope_export.core.sizes import Size

MAX_BATCH = 64
MAX_RETRACES = 8
MAX_REASON_LENGTH = 200
# These axes grow with the tokens, each in proportion to the part of the size that is named.
GROWS_LIKE = {"past": "tokens", "total": "tokens", "patches": "area", "merged_patches": "area"}
# This gives numpy's function for the name of each class in a formula.
FUNCTIONS: dict[str, Any] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Pow": np.power,
    "PowByNatural": np.power,
    "FloatPow": np.power,
    "FloorDiv": np.floor_divide,
    "CleanDiv": np.floor_divide,
    "IntTrueDiv": np.divide,
    "FloatTrueDiv": np.divide,
    "Mod": np.mod,
    "PythonMod": np.mod,
    "Max": np.maximum,
    "Min": np.minimum,
    "ToFloat": np.asarray,
    "TruncToInt": np.trunc,
    "FloorToInt": np.floor,
    "CeilToInt": np.ceil,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}


@dataclass(frozen=True)
class Trace:
    """A traced program, with the axes of its inputs and the size that it was traced at."""

    program: ExportedProgram
    dims: Mapping[str, Dims]
    size: Size
    # What held at each `if` on sizes in the model's own code, as a sympy formula, with its line.
    conditions: Mapping[Any, Line]


@dataclass(frozen=True)
class Branches:
    """The sizes at which a trace's assumptions fail."""

    sizes: Sequence[Size] = ()
    # Those of them past which the search for further branches gave up, each with the reason.
    unexplored: Mapping[Size, str] = field(default_factory=dict)
    # The line of the model's own `if` that goes the other way at each, where there is one.
    lines: Mapping[Size, Line] = field(default_factory=dict)


def sizes_past_assumptions(trace: Trace, retrace: Callable[[Size], Trace]) -> Branches:
    """Find for each assumption the smallest size that breaks it, of every length, grid and batch in range.

    Past an `if` of the model's own, `retrace` traces it again, since a trace of `h == 24 and w == 32` shows
    its first half only.
    """
    candidates = _candidates(trace.size)
    sizes_by_column: dict[int, Size] = {}
    unexplored: dict[Size, str] = {}
    lines: dict[Size, Line] = {}
    retraces = 0
    # Each trace comes with a mask of the candidates that it stands for.
    pending = [(trace, np.ones(candidates.shape[1], bool))]
    while pending:
        current, among = pending.pop()
        for breaking, line in _broken(current, among, candidates):
            column = int(breaking.argmax())
            if column in sizes_by_column:
                continue
            size = _candidate_size(candidates, column)
            sizes_by_column[column] = size

            if line is None:
                continue
            lines[size] = line
            if retraces == MAX_RETRACES:
                unexplored[size] = f"the model has more than {MAX_RETRACES} branches on its sizes"
                continue
            retraces += 1
            try:
                pending.append((retrace(size), breaking))
            except Exception as error:  # The model and the exporter raise many kinds.
                unexplored[size] = f"it cannot be traced there. {summary(error)[:MAX_REASON_LENGTH]}"
    return Branches([sizes_by_column[column] for column in sorted(sizes_by_column)], unexplored, lines)


def _candidate_size(candidates: np.ndarray, column: int) -> Size:
    tokens, batch, *sides = candidates[:, column].tolist()
    grid = (sides[0], sides[1]) if sides else None
    return Size(tokens, grid, batch)


def _broken(
    trace: Trace, among: np.ndarray, candidates: np.ndarray
) -> Iterator[tuple[np.ndarray, Line | None]]:
    """Yield a mask of the candidates that break each assumption, and the line of the model's `if` for it.

    Only the candidates in the mask `among` count.
    """
    axes = _symbolic_axes(trace)
    lengths = _lengths_at_candidates(axes, trace.size, candidates)
    if not axes:
        return

    any_axis, _ = axes[0]
    for formula, line in _assumptions(trace, any_axis.shape_env):
        symbols = getattr(formula, "free_symbols", None)
        if symbols and symbols <= lengths.keys():
            with np.errstate(all="ignore"):
                breaking = among & np.logical_not(_evaluated(formula, lengths))
            if breaking.any():
                yield breaking, line


def _symbolic_axes(trace: Trace) -> list[tuple[Any, list[str]]]:
    """Return the SymNode of each dynamic axis of the inputs, with the parts of the size that it follows."""
    input_names = trace.program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in trace.program.graph.nodes if node.name in input_names]
    axes = []
    for example, dims in zip(examples, trace.dims.values(), strict=True):
        for length, dim in zip(example.shape, dims, strict=True):
            if isinstance(length, torch.SymInt) and isinstance(dim, str):
                axes.append((length.node, dim.split(AXIS_JOINER)))
    return axes


def _lengths_at_candidates(
    axes: list[tuple[Any, list[str]]], traced: Size, candidates: np.ndarray
) -> dict[Any, np.ndarray]:
    """Return each axis's length at every candidate, by its symbol. It is the traced length, scaled."""
    rows = dict(zip(("tokens", "batch", "height", "width"), candidates, strict=False))
    scales = {part: rows[part] / length for part, length in lengths_of(traced).items()}
    scales["area"] = rows["tokens"] / traced.tokens

    lengths = {}
    for axis, parts in axes:
        scale = math.prod(scales.get(GROWS_LIKE.get(part, part), 1) for part in parts)
        lengths[axis.expr] = np.round(axis.hint * scale)
    return lengths


def _evaluated(formula: Any, values: Mapping[Any, np.ndarray]) -> Any:
    """Evaluate a sympy formula at every candidate at once. sympy itself would take minutes."""
    if not formula.args:
        if formula.is_Symbol:
            return values[formula]
        return float(formula) if formula.is_Number else bool(formula)

    operands = [_evaluated(argument, values) for argument in formula.args]
    function = FUNCTIONS.get(type(formula).__name__)
    if function is None:
        return _evaluated_by_sympy(formula.func, operands)
    return function(*operands) if len(operands) == 1 else reduce(function, operands)


def _evaluated_by_sympy(function: Any, operands: list[Any]) -> np.ndarray:
    """Apply a sympy function that numpy lacks, once for each distinct combination of operands."""

    @cache
    def evaluate(*numbers: Any) -> float:
        exact = [int(number) if number % 1 == 0 else number for number in numbers]
        return float(function(*exact))

    return np.vectorize(evaluate)(*operands)


def _assumptions(trace: Trace, shape_env: Any) -> Iterator[tuple[Any, Line | None]]:
    """Yield each formula that the trace takes to hold, and its line if it comes from the model's own `if`."""
    runtime_asserts = list(itertools.chain.from_iterable(shape_env.deferred_runtime_asserts.values()))
    # The model's own come first, since of two that break at one size only the first is followed.
    for condition, line in trace.conditions.items():
        yield shape_env.replace(condition), line
    for guard in (*shape_env.guards, *runtime_asserts):
        yield guard.expr, None
    for symbol, bounds in trace.program.range_constraints.items():
        yield symbol >= bounds.lower, None
        yield symbol <= bounds.upper, None


def _candidates(traced: Size) -> np.ndarray:
    """Return the candidate sizes as columns, the least work first. The rows are tokens, batch and any sides.

    Lengths start at 2, since the sweep of sizes that every graph is run on has those of 1.
    """
    if traced.grid:
        sides = np.indices((IMAGE_SIDE - 1, IMAGE_SIDE - 1)).reshape(2, -1) + 2
        tokens = sides.prod(0)
    else:
        tokens = np.arange(2, MIN_SEQUENCE_POSITIONS + 1)
        sides = np.zeros((0, len(tokens)), np.int64)
    rows = np.vstack([tokens, np.full_like(tokens, min(traced.batch, 2)), sides])

    if traced.batch > 1:
        batches = [[traced.tokens, batch, *(traced.grid or ())] for batch in range(2, MAX_BATCH + 1)]
        rows = np.hstack([rows, np.transpose(batches)])

    work = rows[0] * rows[1]
    return rows[:, np.argsort(work, kind="stable")]
