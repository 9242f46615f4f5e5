"""Finds the model's own weights behind a quantized tensor, by their values.

An exporter may transpose, join, split or reorder weights, and it renames them. So each row of the tensor is
looked for among the rows of every weight of the model.

A row's *sketch* is its first columns, which are enough to search by. The *anchor* is the row that is being
looked for. Where it is found, the tensor's other rows are tried next.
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
# This is a share of the weights' own size. A quantizer that loses more has kept too little to know them by.
MAX_RELATIVE_ERROR = 0.7
# Rows are looked for by this many of their first columns, and that many candidates are compared in full.
SKETCH_COLUMNS = 64
CANDIDATES = 16
MIN_ROW_WIDTH = SKETCH_COLUMNS // 8
# From this cosine on, a row is taken to have been made from another.
RELATED = 0.7
ROWS_AT_A_TIME = 512


@dataclass(frozen=True)
class WeightMatch:
    """What the search for one quantized tensor found."""

    # The model's weights in the tensor's own layout, if every row was found to within the quantizer.
    values: np.ndarray | None = None
    # Otherwise, whether the first row that was not found is at least like one of the model's.
    is_related: bool = False


@dataclass(frozen=True)
class _Layout:
    """One way to see a tensor as rows."""

    width: int
    to_rows: Callable[[np.ndarray], np.ndarray]
    to_tensor: Callable[[np.ndarray], np.ndarray]


def _layouts(shape: tuple[int, ...]) -> Iterator[_Layout]:
    """Yield the ways to see a tensor as rows: a matrix's rows, its columns, and a convolution's filters."""
    yield _Layout(
        width=shape[-1],
        to_rows=lambda tensor: tensor.reshape(-1, shape[-1]),
        to_tensor=lambda rows: rows.reshape(shape),
    )
    if len(shape) > 1:
        swapped = (*shape[:-2], shape[-1], shape[-2])
        yield _Layout(
            width=shape[-2],
            to_rows=lambda tensor: tensor.swapaxes(-1, -2).reshape(-1, shape[-2]),
            to_tensor=lambda rows: rows.reshape(swapped).swapaxes(-1, -2),
        )
    if len(shape) > 2:
        yield _Layout(
            width=math.prod(shape[1:]),
            to_rows=lambda tensor: tensor.reshape(shape[0], -1),
            to_tensor=lambda rows: rows.reshape(shape),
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
        """Pair these rows of a tensor with the matrix's, where the row `anchor` is this one.

        Return the numbers in the tensor and those in the matrix, without the rows that fall outside it.
        """
        in_matrix = numbers - anchor + self.number
        is_inside = (in_matrix >= 0) & (in_matrix < len(self.matrix))
        return numbers[is_inside], in_matrix[is_inside]


class _RowIndex:
    """Every row of one width that the model has."""

    def __init__(self, matrices: Sequence[np.ndarray]) -> None:
        self._matrices = matrices
        self._starts = np.cumsum([0, *map(len, matrices)])
        self._sketch = np.concatenate([matrix[:, :SKETCH_COLUMNS] for matrix in matrices])
        self._squares = np.square(self._sketch).sum(axis=1)

    def nearest(self, row: np.ndarray) -> list[_Place]:
        """Return the places of the nearest rows, the nearest first."""
        # These are the squared distances, less the square of `row`, which is the same for all.
        distances = self._squares - 2 * (self._sketch @ row[:SKETCH_COLUMNS])
        count = min(CANDIDATES, len(distances))
        candidates = map(self._place, np.argpartition(distances, count - 1)[:count])
        return sorted(candidates, key=lambda place: float(np.square(place.row - row).sum()))

    def _place(self, number: int) -> _Place:
        matrix_number = int(np.searchsorted(self._starts, number, side="right")) - 1
        return _Place(self._matrices[matrix_number], int(number - self._starts[matrix_number]))


class ModelWeights:
    """A model's weights, searchable by their values."""

    def __init__(self, tensors: Sequence[np.ndarray]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.ndim and tensor.size]
        self._indexes: dict[int, _RowIndex | None] = {}

    def match(self, quantized: Dequantized) -> WeightMatch:
        """Look for the weights that a quantized tensor was made from, in each of its layouts."""
        is_related = False
        for layout in _layouts(quantized.values.shape or (1,)):
            # A short row would be found anywhere, unless it is all that the tensor has.
            if layout.width < min(MIN_ROW_WIDTH, quantized.values.size):
                continue
            index = self._index(layout.width)
            if index is None:
                continue

            rows = quantized.rearranged(layout.to_rows).rearranged(np.ascontiguousarray)
            match = _match_rows(rows, index)
            if match.values is not None:
                return WeightMatch(layout.to_tensor(match.values).reshape(quantized.values.shape))
            is_related |= match.is_related
        return WeightMatch(is_related=is_related)

    def _index(self, width: int) -> _RowIndex | None:
        """Return the index of the model's rows of this width, or None if it has none."""
        if width not in self._indexes:
            matrices = []
            for tensor in self._tensors:
                matrices += [
                    layout.to_rows(tensor) for layout in _layouts(tensor.shape) if layout.width == width
                ]
            self._indexes[width] = _RowIndex(matrices) if matrices else None
        return self._indexes[width]


def _match_rows(rows: Dequantized, index: _RowIndex) -> WeightMatch:
    """Find one of the model's rows behind each of these, and give up at the first that has none."""
    exact = np.empty_like(rows.values)
    is_pending = np.ones(len(exact), bool)
    squared_sizes = np.square(rows.values[:, :SKETCH_COLUMNS]).sum(axis=1)

    def take_fitting(in_tensor: np.ndarray, matrix: np.ndarray, in_matrix: np.ndarray) -> None:
        """Settle each of these rows of the tensor that fits its partner in the matrix."""
        for start in range(0, len(in_tensor), ROWS_AT_A_TIME):
            numbers = in_tensor[start : start + ROWS_AT_A_TIME]
            candidates = matrix[in_matrix[start : start + ROWS_AT_A_TIME]]
            fits = _is_within_quantizer(rows.rearranged(itemgetter(numbers)), candidates)
            exact[numbers[fits]] = candidates[fits]
            is_pending[numbers[fits]] = False

    searched_matrices: list[np.ndarray] = []
    while is_pending.any():
        # The largest row is the one that its quantizer blurs least.
        anchor = int(np.where(is_pending, squared_sizes, -1).argmax())
        nearest = index.nearest(rows.values[anchor])
        anchor_row = rows.rearranged(itemgetter([anchor]))
        fits = _is_within_quantizer(anchor_row, np.stack([place.row for place in nearest]))
        if not fits.any():
            return WeightMatch(is_related=_cosine(rows.values[anchor], nearest[0].row) > RELATED)

        place = _likeliest(list(compress(nearest, fits)), rows, anchor, np.flatnonzero(is_pending))
        take_fitting(np.array([anchor]), place.matrix, np.array([place.number]))

        pending = np.flatnonzero(is_pending)
        if not any(matrix is place.matrix for matrix in searched_matrices):
            # Usually the rows around it are that matrix's too, in the same order.
            searched_matrices.append(place.matrix)
            in_tensor, in_matrix = place.lined_up(anchor, pending)
            take_fitting(in_tensor, place.matrix, in_matrix)
        elif len(pending):
            # A second anchor in one matrix shows that its rows were reordered.
            take_fitting(pending, place.matrix, _nearest_rows(rows.values[pending], place.matrix))

    if np.linalg.norm(exact - rows.values) > MAX_RELATIVE_ERROR * np.linalg.norm(exact):
        return WeightMatch()
    return WeightMatch(exact)


def _likeliest(places: list[_Place], rows: Dequantized, anchor: int, pending: np.ndarray) -> _Place:
    """Return the place for the anchor at which the pending rows line up best.

    Where a layer began as a copy of another, one row fits both, and only many rows tell them apart.
    """

    def share_rounded_wrongly(place: _Place) -> float:
        in_tensor, in_matrix = (numbers[:ROWS_AT_A_TIME] for numbers in place.lined_up(anchor, pending))
        errors = np.abs(rows.values[in_tensor] - place.matrix[in_matrix])
        return float((errors > rows.steps[in_tensor] / 2).mean())

    return min(places, key=share_rounded_wrongly) if len(places) > 1 else places[0]


def _nearest_rows(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return for each row the number of the matrix's row whose sketch is nearest."""
    sketch = matrix[:, :SKETCH_COLUMNS]
    squares = np.square(sketch).sum(axis=1)
    parts = np.array_split(rows[:, :SKETCH_COLUMNS], math.ceil(len(rows) / ROWS_AT_A_TIME))
    return np.concatenate([(squares - 2 * part @ sketch.T).argmin(axis=1) for part in parts])


def _is_within_quantizer(rows: Dequantized, weights: np.ndarray) -> np.ndarray:
    """Tell for each row whether the quantizer could have made it from those weights."""
    # The quantizer may have read the weights in half precision, and stored its scales so.
    slack = BF16.roundoff * np.abs(weights) + FP16.smallest_normal * FP16.roundoff
    allowed = np.where(rows.is_at_limit, MAX_CLIPPED_STEPS, MAX_ROUNDING_STEPS).astype(np.float32)
    return (np.abs(rows.values - weights) <= allowed * rows.steps + slack).all(axis=1)


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-30))
