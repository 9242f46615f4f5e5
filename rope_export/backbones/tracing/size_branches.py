"""Sizes at which a trace's own assumptions fail. There the model takes a branch that no graph holds."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rope_export.backbones.input_axes import lengths_of
from rope_export.core.dtypes import Dims
from rope_export.core.errors import summary
from rope_export.core.position_range import IMAGE_SIDE, MIN_SEQUENCE_POSITIONS
from rope_export.core.sizes import Size

MAX_BATCH = 64
MAX_RETRACES = 8
# Axes that grow with the tokens.
LIKE = {"past": "tokens", "total": "tokens", "patches": "area", "merged_patches": "area"}
# By the name of each class in a formula.
FUNCTIONS: dict[str, Any] = {
    name: function
    for names, function in {
        "Add": np.add,
        "Mul": np.multiply,
        "Pow PowByNatural FloatPow": np.power,
        "FloorDiv CleanDiv": np.floor_divide,
        "IntTrueDiv FloatTrueDiv": np.divide,
        "Mod PythonMod": np.mod,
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
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    dims: Mapping[str, Dims]
    size: Size
    # What held at each `if` on sizes in the model's own code, as sympy formulas.
    conditions: list[Any]


@dataclass(frozen=True)
class Branches:
    """The sizes at which a trace's assumptions fail."""

    sizes: Sequence[Size] = ()
    # Those of them past which the search for further branches gave up, each with the reason.
    unexplored: Mapping[Size, str] = field(default_factory=dict)


def sizes_past_assumptions(trace: Trace, retrace: Callable[[Size], Trace]) -> Branches:
    """For each assumption, the smallest size that breaks it, of every length, grid and batch in range.

    Past an `if` of the model's own it is traced again, since `h == 24 and w == 32` shows its first half only.
    """
    candidates = _candidates(trace.size)
    found = dict[int, Size]()
    pending = [(trace, np.ones(candidates.shape[1], bool))]
    retraced = 0
    unexplored: dict[Size, str] = {}
    while pending:
        for breaking, is_the_models in _broken(*pending.pop(), candidates):
            if (first := int(breaking.argmax())) in found:
                continue
            tokens, batch, *sides = candidates[:, first].tolist()
            size = found[first] = Size(tokens, (sides[0], sides[1]) if sides else None, batch)
            if not is_the_models:
                continue
            if retraced == MAX_RETRACES:
                unexplored[size] = f"the model has more than {MAX_RETRACES} branches on its sizes"
                continue
            retraced += 1
            try:
                pending.append((retrace(size), breaking))
            except Exception as error:  # The model and the exporter raise many kinds.
                unexplored[size] = f"it cannot be traced there. {summary(error)[:200]}"
    return Branches([found[index] for index in sorted(found)], unexplored)


def _broken(trace: Trace, among: np.ndarray, candidates: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Which candidates break each assumption, and whether that is a branch in the model's own code."""
    program = trace.program
    dims = trace.dims
    traced = trace.size
    names = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    axes = [
        (length.node, role.split("_x_"))
        for example, shape in zip(examples, dims.values(), strict=True)
        for length, role in zip(example.shape, shape, strict=True)
        if isinstance(length, torch.SymInt) and isinstance(role, str)
    ]
    lengths = dict(zip(("tokens", "batch", "height", "width"), candidates, strict=False))
    scale = {role: lengths[role] / length for role, length in lengths_of(traced).items()}
    scale["area"] = lengths["tokens"] / traced.tokens
    values = {
        axis.expr: np.round(axis.hint * math.prod(scale.get(LIKE.get(role, role), 1) for role in roles))
        for axis, roles in axes
    }
    if axes:
        for formula, is_the_models in _assumptions(trace, axes[0][0].shape_env):
            if getattr(formula, "free_symbols", None) and formula.free_symbols <= values.keys():
                with np.errstate(all="ignore"):
                    breaking = among & np.logical_not(_evaluated(formula, values))
                if breaking.any():
                    yield breaking, is_the_models


def _evaluated(formula: Any, values: Mapping[Any, np.ndarray]) -> Any:
    """At every candidate at once. sympy would take minutes."""
    if not formula.args:
        return (
            values[formula] if formula.is_Symbol else float(formula) if formula.is_Number else bool(formula)
        )
    operands = [_evaluated(each, values) for each in formula.args]
    if (function := FUNCTIONS.get(type(formula).__name__)) is None:
        return np.vectorize(
            cache(lambda *at: float(formula.func(*(int(x) if x % 1 == 0 else x for x in at))))
        )(*operands)
    return function(*operands) if len(operands) == 1 else reduce(function, operands)


def _assumptions(trace: Trace, shapes: Any) -> Iterator[tuple[Any, bool]]:
    # The model's own come first, since of two that break at one size only the first is followed.
    checks = [check for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    yield from ((shapes.replace(condition), True) for condition in trace.conditions)
    yield from ((each.expr, False) for each in (*shapes.guards, *checks))
    for symbol, bounds in trace.program.range_constraints.items():
        yield from ((symbol >= bounds.lower, False), (symbol <= bounds.upper, False))


def _candidates(traced: Size) -> np.ndarray:
    """Rows of tokens, batch and any sides, the least work first. From 2 up: the sweep has sizes of 1."""
    if traced.grid:
        sides = np.indices((IMAGE_SIDE - 1, IMAGE_SIDE - 1)).reshape(2, -1) + 2
        tokens = sides.prod(0)
    else:
        tokens = np.arange(2, MIN_SEQUENCE_POSITIONS + 1)
        sides = np.zeros((0, len(tokens)), np.int64)
    batches = [[traced.tokens, each, *(traced.grid or ())] for each in range(2, MAX_BATCH + 1)]
    rows = np.vstack([tokens, np.full_like(tokens, min(traced.batch, 2)), sides])
    rows = np.hstack([rows, np.transpose(batches)]) if traced.batch > 1 else rows
    return rows[:, np.argsort(rows[0] * rows[1], kind="stable")]
