"""What a rotation does: which channels it pairs, and where in its tables each pair's cos and sin stand."""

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
    # The order of its axes that puts the columns last, if they are not.
    order: tuple[int, ...] | None
    width: int

    def columns_last(self, entries: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Flat indices in the table as it stands, to those in that order."""
        places = np.unravel_index(entries, shape)
        order = self.order or range(len(shape))
        return np.ravel_multi_index([places[axis] for axis in order], [shape[axis] for axis in order])


@dataclass(frozen=True)
class Entries:
    """One number for each pair: its column, counted through all the tables, and a factor."""

    columns: tuple[int, ...]
    factors: tuple[float, ...]

    def of(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        columns = np.array(self.columns)
        starts = np.cumsum([0, *(table.shape[-1] for table in tables)])
        first, last = np.searchsorted(starts, [columns.min(), columns.max()], "right") - 1
        table = tables[first] if first == last else np.concatenate(tables[first : last + 1], axis=-1)
        columns -= starts[first]
        is_run = np.array_equal(columns, columns[0] + np.arange(len(columns)))
        picked = table[..., columns[0] : columns[-1] + 1] if is_run else table[..., columns]
        picked = picked.astype(np.float32, copy=False)
        return picked if set(self.factors) == {1} else picked * np.array(self.factors, np.float32)


@dataclass(frozen=True)
class Arrangement:
    """How x and y are laid out, where they are alike and another rotation can be put between them."""

    axes: Axes
    # Whether the last axis holds all heads. `axes` then counts them as an axis of their own.
    packed: bool = False


@dataclass(frozen=True)
class Pattern:
    head_dim: int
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
        """With a cos and a sin table that have a column for each pair, or for each channel."""
        width = layout.pairs if columns == "pairs" else layout.width
        ones = (1.0,) * layout.pairs
        first, second = (np.arange(layout.pairs),) * 2 if columns == "pairs" else layout.write
        cos, sin = (
            (Entries(tuple((first + start).tolist()), ones), Entries(tuple((second + start).tolist()), ones))
            for start in (0, width)
        )
        read, write = pairs_of(layout)
        return cls(layout.head_dim, read, write, cos, sin, (TableForm(None, width),) * 2, rows)

    @cached_property
    def layout(self) -> Layout | None:
        """None if the pairing has no name, or the rotated channels are not the first."""
        count = len(self.read)
        pairings = (each for each in get_args(Pairing) if each != "half-per-axis" or count % 2 == 0)
        layouts = (Layout(self.head_dim, count, pairing) for pairing in pairings)
        return next((layout for layout in layouts if pairs_of(layout) == (self.read, self.write)), None)

    @cached_property
    def pairing(self) -> str:
        """Its name, wherever in the head the rotated channels stand."""
        first = self.read[0][0]
        count = len(self.read)
        read, write = (tuple((a - first, b - first) for a, b in pairs) for pairs in (self.read, self.write))
        layout = replace(self, head_dim=2 * count, read=read, write=write).layout
        return layout.pairing if layout else "irregular"

    @property
    def order(self) -> Pairs:
        """Where it writes its pairs, from the first on. That of q must be that of k."""
        first = min(min(self.write))
        return tuple((a - first, b - first) for a, b in self.write)

    def phasors(self, tables: Sequence[np.ndarray], batch: int) -> tuple[np.ndarray, np.ndarray | None]:
        """`[batch or 1, rows, pairs]` for the first channels, and for the second where that differs."""
        laid_out = [
            self._laid_out(table, form, batch) for table, form in zip(tables, self.forms, strict=True)
        ]
        if len({table.shape[:2] for table in laid_out}) > 1:
            raise RunError("Its cos and sin have different numbers of rows.")
        cos, other_cos, sin, other_sin = (entries.of(laid_out) for entries in (*self.cos, *self.sin))
        are_equal = np.array_equal(cos, other_cos) and np.array_equal(sin, other_sin)
        return _complex(cos, sin), None if are_equal else _complex(other_cos, other_sin)

    def _laid_out(self, table: np.ndarray, form: TableForm, batch: int) -> np.ndarray:
        rows: Rows = self.rows if "tokens" in self.rows else (*self.rows, "tokens")
        lengths = [batch if axis == "batch" else -1 if axis == "tokens" else axis for axis in rows]
        if "batch" in rows and table.shape[:1] == (1,) and table.ndim == 3 and rows[0] == "batch":
            lengths[0] = 1  # a fused operator's rows, which are the same for the whole batch at some steps
        try:
            table = (table.transpose(form.order) if form.order else table).reshape(*lengths, form.width)
        except ValueError as error:
            raise RunError(f"Its table is {list(table.shape)}, which does not fit q and k.") from error
        named = [rows.index(axis) for axis in ("batch", "tokens") if axis in rows]
        table = np.moveaxis(table, named, range(-1 - len(named), -1))
        copies = (
            table.reshape(-1, table.shape[-3] if "batch" in rows else 1, *table.shape[-2:])
            if table.size
            else None
        )
        if copies is None or any(not np.array_equal(each, copies[0], equal_nan=True) for each in copies[1:]):
            raise RunError(
                "Its table is empty." if copies is None else "Its angles differ from head to head."
            )
        return copies[0]


def pairs_of(layout: Layout) -> tuple[Pairs, Pairs]:
    read, write = (tuple(zip(a.tolist(), b.tolist(), strict=True)) for a, b in (layout.read, layout.write))
    return read, write


def _complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    result = np.empty(real.shape, np.complex64)
    result.real = real
    result.imag = imaginary
    return result
