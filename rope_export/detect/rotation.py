"""Reads off what a region does, by feeding it numbered channels and numbered table columns."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import roundoff
from rope_export.core.float64 import rotate
from rope_export.core.layouts import Layout, Pairing
from rope_export.detect.regions import Region
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.cutting import Cut, Values

# The axes of x, by its rank, that may be: batch, heads, tokens. None is an axis that x lacks.
Axes = tuple[int | None, int | None, int]
ARRANGEMENTS: dict[int, tuple[Axes, ...]] = {
    4: ((0, 1, 2), (0, 2, 1)),
    3: ((None, 1, 0), (0, None, 1)),
    2: ((None, None, 0),),
}


class NotRopeError(Exception):
    """The message completes "It was left alone because ..."."""


@dataclass(frozen=True)
class TableColumns:
    """Where one number for each pair stands in a table of the file."""

    table: ir.Value
    width: int
    indices: tuple[int, ...]
    signs: tuple[int, ...]

    def of(self, values: Values, token_axis: int | None) -> np.ndarray:
        """`[batch or 1, rows, pairs]`."""
        table = values[self.table]
        rows = 1 if token_axis is None else table.shape[token_axis]
        return table.reshape(-1, rows, self.width)[..., self.indices].astype(np.float64) * self.signs


@dataclass(frozen=True)
class RotationPattern:
    layout: Layout
    axes: Axes
    dtype: np.dtype
    # Each of the two appears twice in a rotation: in a pair's first channel, and in its second.
    cos: tuple[TableColumns, TableColumns]
    sin: tuple[TableColumns, TableColumns]
    # In the tables. None if they have a single row.
    token_axis: int | None
    has_prefix: bool

    def phasors(self, values: Values) -> np.ndarray:
        cos, other_cos, sin, other_sin = (each.of(values, self.token_axis) for each in (*self.cos, *self.sin))
        # Relative, so that the slowest pairs count as much as the fastest.
        if not all(np.allclose(a, b, 8 * self.unit, 1e-12) for a, b in ((cos, other_cos), (sin, other_sin))):
            raise NotRopeError("the two channels of a pair rotate by different angles")
        return cos + 1j * sin

    @property
    def unit(self) -> float:
        return roundoff(self.dtype)

    def holds(self, x: np.ndarray, y: np.ndarray, phasors: np.ndarray) -> bool:
        """Whether y is x, rotated by the phasors of its last tokens."""
        x, y = (self._canonical(array).astype(np.float64) for array in (x, y))
        prefix = x.shape[2] - phasors.shape[1]
        if prefix < 0 or (prefix and not self.has_prefix) or len(phasors) not in (1, len(x)):
            return False
        expected = np.concatenate([x[:, :, :prefix], rotate(self.layout, x[:, :, prefix:], phasors)], axis=2)
        scale = np.abs(x).max(axis=-1, keepdims=True) * np.abs(phasors).max()
        return bool((np.abs(y - expected) <= 24 * self.unit * scale + 1e-7).all())

    @property
    def reordering(self) -> tuple[list[int], list[int]]:
        """The permutation that puts x's axes in order, and the places of those that it lacks."""
        present = [axis for axis in self.axes if axis is not None]
        return [*present, len(present)], [place for place, axis in enumerate(self.axes) if axis is None]

    def _canonical(self, array: np.ndarray) -> np.ndarray:
        order, missing = self.reordering
        return np.expand_dims(array.transpose(order), missing)


def _long_axes(table: np.ndarray) -> list[int]:
    return [axis for axis, length in enumerate(table.shape) if length > 1]


def _width(table: np.ndarray) -> int:
    return table.shape[_long_axes(table)[-1]] if table.size > 1 else 1


def read_rotation(source: OpenModel, region: Region, probes: list[tuple[Values, Values]]) -> RotationPattern:
    """`probes` hold the region's operands and x's shape, from runs of the whole model."""
    random, dtype = np.random.default_rng(0), probes[0][0][region.tables[0]].dtype
    trials = [
        {value: values[value] for value in region.operands}
        | region.fed(random.standard_normal(shapes[region.x], np.float32).astype(dtype))
        for values, shapes in probes
    ]
    cut = Cut(source, trials[0], [region.y])
    layout, cos, sin = _pairs(_terms(cut, region, trials[0]), trials[0], region.x)
    results = [cut.run(trial)[0][region.y] for trial in trials]
    x, table = trials[0][region.x], trials[0][cos[0].table]
    for axes in ARRANGEMENTS.get(x.ndim, ()):
        token_axis = _long_axes(table)[-2] if x.shape[axes[2]] > 1 and len(_long_axes(table)) > 1 else None
        has_prefix = token_axis is not None and table.shape[token_axis] < x.shape[axes[2]]
        rotation = RotationPattern(layout, axes, dtype, cos, sin, token_axis, has_prefix)
        if any(
            trial[each.table].shape != trial[cos[0].table].shape for trial in trials for each in (*cos, *sin)
        ):
            break
        phasors = [rotation.phasors(trial) for trial in trials]
        if any(np.ptp(np.abs(each)) > 0.02 * np.abs(each).max() for each in phasors):
            raise NotRopeError("it scales pairs unevenly, so it is not a rotation")
        if all(rotation.holds(t[region.x], y, p) for t, y, p in zip(trials, results, phasors, strict=True)):
            return rotation
    raise NotRopeError("its angles do not follow the tokens alone")


# (output channel, input channel): (table, column, sign)
Terms = dict[tuple[int, int], tuple[ir.Value, int, int]]


def _terms(cut: Cut, region: Region, trial: Values) -> Terms:
    x = trial[region.x]

    def numbered(like: np.ndarray, width: int) -> np.ndarray:
        return np.resize(np.arange(1, width + 1).astype(like.dtype), like.shape)

    def last_token(x: np.ndarray, table: Values) -> np.ndarray:
        silent = {value: np.zeros_like(trial[value]) for value in region.tables}
        y = cut.run(trial | silent | table | region.fed(x))[0][region.y]
        return y.reshape(-1, y.shape[-1])[-1].astype(np.float64)

    ones, channels, terms = np.ones_like(x), numbered(x, x.shape[-1]), {}
    passed = last_token(ones, {})
    for table in region.tables:
        width = _width(trial[table])
        columns = last_token(ones, {table: numbered(trial[table], width)}) - passed
        sources = last_token(channels, {table: np.ones_like(trial[table])})
        for output in np.flatnonzero(columns).tolist():
            if not 1 <= abs(columns[output]) <= width or not np.isfinite(sources[output]):
                raise NotRopeError("it does not rotate pairs of channels")
            term = table, int(abs(columns[output])) - 1, int(np.sign(columns[output]))
            terms[output, int(abs(sources[output])) - 1] = term
    return terms


def _pairs(
    terms: Terms, trial: Values, x: ir.Value
) -> tuple[Layout, tuple[TableColumns, TableColumns], tuple[TableColumns, TableColumns]]:
    def columns(outputs: np.ndarray, inputs: np.ndarray, sign: int = 1) -> TableColumns | None:
        found = [terms[key] for key in zip(outputs.tolist(), inputs.tolist(), strict=True) if key in terms]
        if len(found) < len(outputs) or len({table for table, _, _ in found}) > 1:
            return None
        (table, *_), indices, signs = zip(*found, strict=True)
        return TableColumns(table, _width(trial[table]), indices, tuple(sign * each for each in signs))

    pairs, head_dim = len(terms) // 4, trial[x].shape[-1]
    for pairing in get_args(Pairing) if 0 < 2 * pairs <= head_dim else ():
        if pairing == "half-per-axis" and pairs % 2:
            continue
        layout = Layout(head_dim, pairs, pairing)
        (a, b), (first, second) = layout.read, layout.write
        cos, other_cos = columns(first, a), columns(second, b)
        sin, other_sin = columns(second, a), columns(first, b, -1)
        if cos and other_cos and sin and other_sin:
            return layout, (cos, other_cos), (sin, other_sin)
    raise NotRopeError("it does not rotate pairs of channels")
