"""From the terms of a region to its pattern, or to the reason that it is no rotation."""

import math
from dataclasses import replace

import numpy as np

from rope_export.core.sizes import Size
from rope_export.detect.rotations.patterns import Arrangement, Axes, Entries, Pattern, Rows, TableForm
from rope_export.detect.rotations.regions import Region
from rope_export.detect.rotations.terms import NO_TABLE, NotRopeError, Terms, Tracer
from rope_export.detect.tables.table import Table

ARRANGEMENTS: dict[int, tuple[Axes, ...]] = {
    4: ((0, 1, 2), (0, 2, 1), (1, 2, 0)),
    3: ((0, None, 1), (None, 1, 0), (None, 0, 1)),
    2: ((None, None, 0),),
}
CHECKED_ROWS = 24
NO_PAIRS = "it does not rotate pairs of channels"
IRREGULAR = "its angles do not follow the tokens alone"
# The fields of a term in a row. The offset leads from the channel that is written to the one that is read.
OFFSET, COLUMN, FACTOR = range(3)


def decode(tracer: Tracer, region: Region) -> tuple[Pattern, tuple[Table, ...]]:
    """The channels are on y's last axis, or failing that on an earlier one."""
    rank = len(tracer.evaluation.shape(region.y))
    for axis in range(rank - 1, 0, -1):
        if (rows := _Rows(tracer, region, axis)).has_pairs():
            return rows.pattern()
    raise NotRopeError(NO_PAIRS)


class _Rows:
    """y as rows of channels. Its last row, past any prefix, gives the pattern that all must follow."""

    def __init__(self, tracer: Tracer, region: Region, axis: int) -> None:
        self._tracer = tracer
        self._region = region
        self._axis = axis
        self._shape = tracer.evaluation.shape(region.y)
        self._channels = self._shape[axis]
        self._lengths = np.delete(self._shape, axis)
        self._last = self._lengths - 1

    def _terms(self, rows: np.ndarray, channels: np.ndarray) -> Terms:
        """`rows` is `[count, axes]`. Sorted by row, channel and element."""
        index = list(rows.T[..., None])
        index.insert(self._axis, channels)
        terms = self._tracer.terms(self._region, np.ravel_multi_index(index, self._shape).ravel())
        return terms.where(np.lexsort((terms.element, terms.sample)))

    def has_pairs(self) -> bool:
        if not math.prod(self._shape):
            return False
        terms = self._row = self._terms(self._last[None], np.arange(self._channels))
        return len(terms.sample) > len(np.unique(terms.element)) == self._channels

    def pattern(self) -> tuple[Pattern, tuple[Table, ...]]:
        used = [number for number in dict.fromkeys(self._row.table.tolist()) if number != NO_TABLE]
        if not used:
            raise NotRopeError(NO_PAIRS)
        varying, prefix = self._varying_axes()
        counts = (self._lengths - prefix)[varying]
        forms = {number: self._form(number, math.prod(counts)) for number in used}
        random = np.random.default_rng(0).integers(0, self._lengths, (CHECKED_ROWS, len(self._lengths)))
        rows = np.array([self._last, 0 * self._last, np.minimum(prefix, self._last), *random])
        terms = self._terms(rows, np.arange(self._channels))
        row_of_term, channel = np.divmod(terms.sample, self._channels)
        in_place = self._tracer.evaluation.shape(self._region.x) == self._shape and np.array_equal(
            np.delete(np.unravel_index(terms.element, self._shape), self._axis, axis=0).T, rows[row_of_term]
        )
        described, *others = (
            self._described(
                terms._replace(sample=channel).where(row_of_term == index),
                forms,
                int(np.ravel_multi_index(tuple((row - prefix)[varying]), counts)) if varying else 0,
            )
            for index, row in enumerate(rows)
            if (row >= prefix).all()
        )
        if not all(np.array_equal(array, described) for array in others):
            raise NotRopeError(IRREGULAR)
        size = self._tracer.evaluation.step.size
        roles = _roles(counts.tolist(), size)
        pattern = _paired(described, tuple(forms.values()), _merged(roles))
        if in_place and self._axis == len(self._shape) - 1:
            by_role = dict[int, object](zip(varying, roles, strict=True))
            pattern = replace(pattern, arrangement=_arrangement(self._shape, pattern.head_dim, by_role, size))
        return replace(pattern, has_prefix=bool(prefix.any())), tuple(
            self._tracer.tables[each] for each in used
        )

    def _varying_axes(self) -> tuple[list[int], np.ndarray]:
        """Those along which the table's row changes, and for each axis the leading rows that pass through."""
        channel = self._row.sample[self._row.table != NO_TABLE][:1]
        varying = []
        prefix = np.zeros_like(self._lengths)
        for axis, length in enumerate(self._lengths):
            rows = np.tile(self._last, (length, 1))
            rows[:, axis] = np.arange(length)
            terms = self._terms(rows, channel)
            scaled = terms.where(terms.table != NO_TABLE)
            firsts = np.unique(scaled.sample, return_index=True)[1]
            prefix[axis] = scaled.sample[0]
            passed = terms.where(terms.sample < prefix[axis])
            if len(firsts) != length - prefix[axis] or not np.array_equal(
                passed.factor, np.ones(prefix[axis])
            ):
                raise NotRopeError("it rotates only some tokens, and not all that follow a prefix")
            if prefix[axis] or np.ptp(scaled.entry[firsts]):
                varying.append(axis)
        return varying, prefix

    def _form(self, number: int, rows: int) -> TableForm:
        shape = self._tracer.tables[number].shape(self._tracer.evaluation)
        if not shape or math.prod(shape) % rows:
            raise NotRopeError(IRREGULAR)
        places = np.unravel_index(self._row.entry[self._row.table == number], shape)
        order = sorted(range(len(shape)), key=lambda axis: bool(np.ptp(places[axis])))
        long = [axis for axis in order if shape[axis] > 1]
        return TableForm(None if long == sorted(long) else tuple(order), math.prod(shape) // rows)

    def _described(self, terms: Terms, forms: dict[int, TableForm], table_row: int) -> np.ndarray:
        """`[channels, 2, fields]`. A channel with one term has a factor of 0 for the other."""
        counts = np.bincount(terms.sample, minlength=self._channels)
        sources, channel = np.unique(terms.element, return_inverse=True)
        if counts.min() < 1 or counts.max() > 2 or len(sources) != self._channels:
            raise NotRopeError(NO_PAIRS)
        column = np.full(len(channel), NO_TABLE)
        start = 0
        for number, form in forms.items():
            own = terms.table == number
            shape = self._tracer.tables[number].shape(self._tracer.evaluation)
            entry = form.columns_last(terms.entry[own], shape)
            if (entry // form.width != table_row).any():
                raise NotRopeError(IRREGULAR)
            column[own] = start + entry % form.width
            start = start + form.width
        described = np.zeros((self._channels, 2, 3))
        slot = np.arange(len(channel)) - (np.cumsum(counts) - counts)[terms.sample]
        described[terms.sample, slot] = np.stack([channel - terms.sample, column, terms.factor], axis=-1)
        return described


def _paired(described: np.ndarray, forms: tuple[TableForm, ...], rows: Rows) -> Pattern:
    """One head's pattern, where the row holds several that are alike."""
    count = len(described)
    periods = (n for n in range(2, count + 1) if count % n == 0)
    head = next(described[:n] for n in periods if (described.reshape(-1, n, 2, 3) == described[:n]).all())
    outputs: dict[tuple[int, int], list[int]] = {}
    for output, terms in enumerate(head):
        has_table = (terms[:, COLUMN] != NO_TABLE) & (terms[:, FACTOR] != 0)
        first, second = (output + terms[:, OFFSET].astype(int)).tolist()
        if has_table.all() and 0 <= first < second < len(head):
            outputs.setdefault((first, second), []).append(output)
        elif has_table.any() or terms[1, FACTOR]:
            raise NotRopeError(NO_PAIRS)
    read = tuple(sorted(outputs))
    if any(len(each) != 2 for each in outputs.values()) or len(np.unique(read)) != 2 * len(read):
        raise NotRopeError(NO_PAIRS)
    write = tuple((outputs[pair][0], outputs[pair][1]) for pair in read)

    def entries(output: int, source: int, sign: int = 1) -> Entries:
        terms = head[[pair[output] for pair in write], source]
        return Entries(
            tuple(terms[:, COLUMN].astype(int).tolist()), tuple((sign * terms[:, FACTOR]).tolist())
        )

    cos = (entries(0, 0), entries(1, 1))
    sin = (entries(1, 0), entries(0, 1, -1))
    return Pattern(len(head), read, write, cos, sin, forms, rows)


def _roles(lengths: list[int], size: Size) -> Rows:
    """Of the axes along which the angles change, by their lengths."""
    may_be_batch = size.batch > 1 and size.batch in lengths and (len(lengths) > 1 or size.tokens == 1)
    batch = lengths.index(size.batch) if may_be_batch else None
    tokens = [axis for axis in range(len(lengths)) if axis != batch]
    if len(tokens) > 1 and math.prod(lengths[axis] for axis in tokens) != size.tokens:
        tokens = [max(reversed(tokens), key=lambda axis: (lengths[axis] == size.tokens, lengths[axis]))]
    if size.tokens == 1 and not size.grid:
        tokens = []
    return tuple(
        "batch" if axis == batch else "tokens" if axis in tokens else n for axis, n in enumerate(lengths)
    )


def _merged(roles: Rows) -> Rows:
    """A grid's rows and columns are both tokens."""
    merged = tuple(
        role for at, role in enumerate(roles) if role != "tokens" or roles[at - 1 : at] != ("tokens",)
    )
    if merged.count("tokens") > 1:
        raise NotRopeError(IRREGULAR)
    return merged


def _arrangement(
    shape: tuple[int, ...], head_dim: int, roles: dict[int, object], size: Size
) -> Arrangement | None:
    packed = shape[-1] != head_dim
    tokens = [axis for axis, role in roles.items() if role == "tokens"]
    batch = [axis for axis, role in roles.items() if role == "batch"]
    fitting = [
        axes
        for axes in ARRANGEMENTS.get(len(shape) + packed, ())
        if (tokens == [axes[2]] or (not tokens and shape[axes[2]] == 1)) and batch in ([], [axes[0]])
        if not packed or axes[1] == len(shape) - 1
    ]
    # Heads may pass for the batch only as long as the tables are the same for all of it.
    fitting.sort(key=lambda axes: (1 if axes[0] is None else shape[axes[0]]) != size.batch)
    return Arrangement(fitting[0], packed) if fitting else None
