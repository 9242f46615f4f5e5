"""Finds the model's own weights behind a quantized tensor, by their values.

An exporter may transpose, join, split or reorder weights, and it renames them. So each row of the tensor is
looked for among the rows of every weight of the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import itemgetter

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.onnx_files.quantized_tensors import Dequantized

# Rounding is off by half a step at most. The rest is room for the quantizer's own arithmetic.
MAX_ROUNDING_STEPS = 0.52
# A quantizer may clip the few largest weights of a block, to give the others finer steps.
MAX_CLIPPED_STEPS = 3.0
# Of the weights' own size. A quantizer that loses more has kept too little to know them by.
MAX_RELATIVE_ERROR = 0.7
# Rows are looked for by this many of their first columns, and that many candidates are compared in full.
SKETCH_COLUMNS = 64
CANDIDATES = 16
# The cosine from which a row is taken to have been made from another.
RELATED = 0.7
ROWS_AT_A_TIME = 512


@dataclass(frozen=True)
class WeightMatch:
    # The model's weights in the tensor's own layout, if every row was found to within the quantizer.
    values: np.ndarray | None = None
    # Otherwise, whether the first row that was not found is at least like one of the model's.
    is_related: bool = False


@dataclass(frozen=True)
class _Layout:
    """One way to see a tensor as rows."""

    rows: Callable[[np.ndarray], np.ndarray]
    tensor: Callable[[np.ndarray], np.ndarray]


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[int, _Layout]]:
    """Yield the width of the rows too: a matrix's rows and columns, and a convolution's filters."""
    yield shape[-1], _Layout(lambda x: x.reshape(-1, shape[-1]), lambda rows: rows.reshape(shape))
    if len(shape) > 1:
        swapped = (*shape[:-2], shape[-1], shape[-2])
        yield (
            shape[-2],
            _Layout(
                lambda x: x.swapaxes(-1, -2).reshape(-1, shape[-2]),
                lambda rows: rows.reshape(swapped).swapaxes(-1, -2),
            ),
        )
    if len(shape) > 2:
        yield (
            math.prod(shape[1:]),
            _Layout(lambda x: x.reshape(shape[0], -1), lambda rows: rows.reshape(shape)),
        )


@dataclass(frozen=True)
class _Place:
    """A row of one of the model's matrices."""

    matrix: np.ndarray
    number: int

    @property
    def row(self) -> np.ndarray:
        return self.matrix[self.number]

    def lined_up(self, anchor: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pair these rows of a tensor with the matrix's, where the row `anchor` is this one."""
        theirs = numbers - anchor + self.number
        inside = (theirs >= 0) & (theirs < len(self.matrix))
        return numbers[inside], theirs[inside]


class _RowIndex:
    """Every row of one width that the model has."""

    def __init__(self, matrices: Sequence[np.ndarray]) -> None:
        self._matrices = matrices
        self._starts = np.cumsum([0, *map(len, matrices)])
        self._sketch = np.concatenate([matrix[:, :SKETCH_COLUMNS] for matrix in matrices])
        self._squares = np.square(self._sketch).sum(axis=1)

    def nearest(self, row: np.ndarray) -> list[_Place]:
        """Return the places of the nearest rows, the nearest first."""
        distances = self._squares - 2 * (self._sketch @ row[:SKETCH_COLUMNS])
        count = min(CANDIDATES, len(distances))
        candidates = map(self._place, np.argpartition(distances, count - 1)[:count])
        return sorted(candidates, key=lambda place: float(np.square(place.row - row).sum()))

    def _place(self, number: int) -> _Place:
        which = int(np.searchsorted(self._starts, number, side="right")) - 1
        return _Place(self._matrices[which], int(number - self._starts[which]))


class ModelWeights:
    def __init__(self, tensors: Sequence[np.ndarray]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.ndim and tensor.size]
        self._indexes: dict[int, _RowIndex | None] = {}

    def match(self, quantized: Dequantized) -> WeightMatch:
        is_related = False
        for width, layout in _layouts(quantized.values.shape or (1,)):
            # A short row would be found anywhere, unless it is all that the tensor has.
            if width < min(SKETCH_COLUMNS // 8, quantized.values.size) or not (index := self._index(width)):
                continue
            found = _match_rows(quantized.rearranged(layout.rows).rearranged(np.ascontiguousarray), index)
            if found.values is not None:
                return WeightMatch(layout.tensor(found.values).reshape(quantized.values.shape))
            is_related |= found.is_related
        return WeightMatch(is_related=is_related)

    def _index(self, width: int) -> _RowIndex | None:
        if width not in self._indexes:
            matrices = [
                layout.rows(tensor)
                for tensor in self._tensors
                for own, layout in _layouts(tensor.shape)
                if own == width
            ]
            self._indexes[width] = _RowIndex(matrices) if matrices else None
        return self._indexes[width]


def _match_rows(rows: Dequantized, index: _RowIndex) -> WeightMatch:
    exact = np.empty_like(rows.values)
    pending = np.ones(len(exact), bool)
    sizes = np.square(rows.values[:, :SKETCH_COLUMNS]).sum(axis=1)

    def take(numbers: np.ndarray, matrix: np.ndarray, theirs: np.ndarray) -> None:
        for start in range(0, len(numbers), ROWS_AT_A_TIME):
            own = numbers[start : start + ROWS_AT_A_TIME]
            candidates = matrix[theirs[start : start + ROWS_AT_A_TIME]]
            fits = _is_within_quantizer(rows.rearranged(itemgetter(own)), candidates)
            exact[own[fits]] = candidates[fits]
            pending[own[fits]] = False

    searched: list[np.ndarray] = []
    while pending.any():
        # The largest row is the one that its quantizer blurs least.
        anchor = int(np.where(pending, sizes, -1).argmax())
        nearest = index.nearest(rows.values[anchor])
        fits = _is_within_quantizer(rows.rearranged(itemgetter([anchor])), np.stack([p.row for p in nearest]))
        if not fits.any():
            return WeightMatch(is_related=_cosine(rows.values[anchor], nearest[0].row) > RELATED)
        place = _likeliest(list(compress(nearest, fits)), rows, anchor, np.flatnonzero(pending))
        take(np.array([anchor]), place.matrix, np.array([place.number]))
        numbers = np.flatnonzero(pending)
        if not any(array is place.matrix for array in searched):
            # Usually the rows around it are that matrix's too, in the same order.
            searched.append(place.matrix)
            own, theirs = place.lined_up(anchor, numbers)
            take(own, place.matrix, theirs)
        elif len(numbers):
            take(numbers, place.matrix, _nearest_rows(rows.values[numbers], place.matrix))
    if np.linalg.norm(exact - rows.values) > MAX_RELATIVE_ERROR * np.linalg.norm(exact):
        return WeightMatch()
    return WeightMatch(exact)


def _likeliest(places: list[_Place], rows: Dequantized, anchor: int, pending: np.ndarray) -> _Place:
    """Where a layer began as a copy of another, one row fits both, and only many rows tell them apart."""

    def share_rounded_wrongly(place: _Place) -> float:
        own, theirs = (array[:ROWS_AT_A_TIME] for array in place.lined_up(anchor, pending))
        return float((np.abs(rows.values[own] - place.matrix[theirs]) > rows.steps[own] / 2).mean())

    return min(places, key=share_rounded_wrongly) if len(places) > 1 else places[0]


def _nearest_rows(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    sketch = matrix[:, :SKETCH_COLUMNS]
    squares = np.square(sketch).sum(axis=1)
    parts = np.array_split(rows[:, :SKETCH_COLUMNS], -(-len(rows) // ROWS_AT_A_TIME))
    return np.concatenate([(squares - 2 * part @ sketch.T).argmin(axis=1) for part in parts])


def _is_within_quantizer(rows: Dequantized, weights: np.ndarray) -> np.ndarray:
    """Tell for each row whether the quantizer could have made it from those weights."""
    # The quantizer may have read the weights in half precision, and stored its scales so.
    slack = BF16.roundoff * np.abs(weights) + FP16.smallest_normal * FP16.roundoff
    allowed = np.where(rows.is_at_limit, MAX_CLIPPED_STEPS, MAX_ROUNDING_STEPS).astype(np.float32)
    return (np.abs(rows.values - weights) <= allowed * rows.steps + slack).all(axis=1)


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-30))
