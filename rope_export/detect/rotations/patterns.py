"""Describes what a rotation does.

A pattern says which channels it pairs, and where in its tables each pair's cos and sin stand. A phasor is
cos + i sin of one pair at one token.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, get_args

import numpy as np

from rope_export.core.errors import RunError
from rope_export.core.layouts import Layout, Pairing

Pairs = tuple[tuple[int, int], ...]
# The axes of x that are batch, heads and tokens. None is an axis that x lacks.
Axes = tuple[int | None, int | None, int]
# What a table's rows count through, outermost first. A number is the length of another axis, such as heads.
Rows = tuple[Literal["batch", "tokens"] | int, ...]


@dataclass(frozen=True)
class TableForm:
    """How to see a table as rows that have `width` columns."""

    # The order of its axes that puts the columns last, if they are not.
    order: tuple[int, ...] | None
    width: int

    def columns_last(self, entries: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Convert flat indices in the table as it stands to those in the table with its columns last."""
        places = np.unravel_index(entries, shape)
        order = self.order or range(len(shape))
        return np.ravel_multi_index([places[axis] for axis in order], [shape[axis] for axis in order])


@dataclass(frozen=True)
class Entries:
    """Where to find one number for each pair: its column, counted through all the tables, and a factor."""

    columns: tuple[int, ...]
    factors: tuple[float, ...]

    def of(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return the numbers as `[..., pairs]` in fp32, from tables that have their columns last."""
        columns = np.array(self.columns)
        starts = np.cumsum([0, *(table.shape[-1] for table in tables)])
        # Only the tables that hold these columns are joined.
        first, last = np.searchsorted(starts, [columns.min(), columns.max()], "right") - 1
        table = tables[first] if first == last else np.concatenate(tables[first : last + 1], axis=-1)
        columns -= starts[first]

        # A slice saves a copy.
        is_run = np.array_equal(columns, columns[0] + np.arange(len(columns)))
        picked = table[..., columns[0] : columns[-1] + 1] if is_run else table[..., columns]
        picked = picked.astype(np.float32, copy=False)
        if set(self.factors) == {1}:
            return picked
        return picked * np.array(self.factors, np.float32)


@dataclass(frozen=True)
class Arrangement:
    """How x and y are laid out, where they are alike and another rotation can be put between them."""

    axes: Axes
    # Whether the last axis holds all heads. `axes` then counts them as an axis of their own.
    packed: bool = False


@dataclass(frozen=True)
class Pattern:
    head_dim: int
    # For each pair, its two channels in a head of x, and in a head of y.
    read: Pairs
    write: Pairs
    # Each appears twice in a rotation: for a pair's first channel, and for its second.
    cos: tuple[Entries, Entries]
    sin: tuple[Entries, Entries]
    forms: tuple[TableForm, ...]
    rows: Rows
    # Whether the first tokens have no row, and pass through.
    has_prefix: bool = False
    arrangement: Arrangement | None = None

    @classmethod
    def of(cls, layout: Layout, columns: Literal["pairs", "channels"], rows: Rows) -> Self:
        """Return a layout's pattern, for cos and sin tables with a column for each pair or each channel."""
        if columns == "pairs":
            width = layout.pairs
            first = second = np.arange(layout.pairs)
        else:
            width = layout.width
            first, second = layout.write

        def entries(table_columns: np.ndarray) -> Entries:
            return Entries(tuple(table_columns.tolist()), (1.0,) * layout.pairs)

        cos = entries(first), entries(second)
        # The columns of the sin table are counted after those of the cos table.
        sin = entries(first + width), entries(second + width)
        read, write = pairs_of(layout)
        form = TableForm(None, width)
        return cls(layout.head_dim, read, write, cos, sin, (form, form), rows)

    @cached_property
    def layout(self) -> Layout | None:
        """The named layout, or None if the pairing has no name or the rotated channels are not first."""
        count = len(self.read)
        for pairing in get_args(Pairing):
            if pairing == "half-per-axis" and count % 2 != 0:
                continue
            layout = Layout(self.head_dim, count, pairing)
            if pairs_of(layout) == (self.read, self.write):
                return layout
        return None

    @cached_property
    def pairing(self) -> str:
        """The name of the pairing, wherever in the head the rotated channels stand."""
        first = self.read[0][0]
        read = _counted_from(first, self.read)
        write = _counted_from(first, self.write)
        layout = replace(self, head_dim=2 * len(read), read=read, write=write).layout
        return layout.pairing if layout else "irregular"

    @property
    def order(self) -> Pairs:
        """Where it writes its pairs, counted from the first channel. q and k must have the same order."""
        return _counted_from(min(min(self.write)), self.write)

    def phasors(self, tables: Sequence[np.ndarray], batch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the phasors, `[batch or 1, rows, pairs]`, of the first and the second channels of the pairs.

        The second are None if they equal the first.

        Raises:
            RunError: The tables do not fit the pattern.
        """
        laid_out = [
            self._laid_out(table, form, batch) for table, form in zip(tables, self.forms, strict=True)
        ]
        if len({table.shape[:2] for table in laid_out}) > 1:
            raise RunError("Its cos and sin have different numbers of rows.")

        cos, second_cos = (entries.of(laid_out) for entries in self.cos)
        sin, second_sin = (entries.of(laid_out) for entries in self.sin)
        if np.array_equal(cos, second_cos) and np.array_equal(sin, second_sin):
            return _complex(cos, sin), None
        return _complex(cos, sin), _complex(second_cos, second_sin)

    def _laid_out(self, table: np.ndarray, form: TableForm, batch: int) -> np.ndarray:
        """Return a table as `[batch or 1, tokens, columns]`."""
        rows: Rows = self.rows if "tokens" in self.rows else (*self.rows, "tokens")
        named_lengths = {"batch": batch, "tokens": -1}
        lengths = [named_lengths[axis] if isinstance(axis, str) else axis for axis in rows]
        if rows[0] == "batch" and table.ndim == 3 and len(table) == 1:
            # At some steps, a fused operator's rows are the same for the whole batch.
            lengths[0] = 1
        try:
            ordered = table.transpose(form.order) if form.order else table
            table = ordered.reshape(*lengths, form.width)
        except ValueError as error:
            raise RunError(f"Its table is {list(table.shape)}, which does not fit q and k.") from error

        # Batch and tokens go just before the columns. Any axis in front of them must only hold copies.
        named_axes = [rows.index(axis) for axis in ("batch", "tokens") if axis in rows]
        table = np.moveaxis(table, named_axes, range(-1 - len(named_axes), -1))
        if not table.size:
            raise RunError("Its table is empty.")
        batch_length = table.shape[-3] if "batch" in rows else 1
        copies = table.reshape(-1, batch_length, *table.shape[-2:])
        if not all(np.array_equal(copy, copies[0], equal_nan=True) for copy in copies[1:]):
            raise RunError("Its angles differ from head to head.")
        return copies[0]


def pairs_of(layout: Layout) -> tuple[Pairs, Pairs]:
    """Return the pairs of channels that a layout reads, and those that it writes."""
    return _zipped(*layout.read), _zipped(*layout.write)


def _zipped(firsts: np.ndarray, seconds: np.ndarray) -> Pairs:
    return tuple(zip(firsts.tolist(), seconds.tolist(), strict=True))


def _counted_from(channel: int, pairs: Pairs) -> Pairs:
    return tuple((first - channel, second - channel) for first, second in pairs)


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    result = np.empty(real.shape, np.complex64)
    result.real = real
    result.imag = imaginary
    return result
