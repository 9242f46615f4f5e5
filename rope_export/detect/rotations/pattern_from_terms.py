"""Decodes a region: from its terms to its pattern, or to the reason that it is no rotation.

The region's result y is seen as rows of channels. A row is described by the two terms of each of its
channels, and every row must have the same description. A prefix is a run of leading tokens, such as a class
token, that pass through unrotated.
"""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from rope_export.core.sizes import Size
from rope_export.detect.rotations.patterns import Arrangement, Axes, Entries, Pattern, Rows, TableForm
from rope_export.detect.rotations.regions import Region
from rope_export.detect.rotations.terms import NO_TABLE, NotRopeError, Terms, Tracer
from rope_export.detect.tables.table import Table

# For each rank of x, the ways in which its axes may be batch, heads and tokens.
ARRANGEMENTS: dict[int, tuple[Axes, ...]] = {
    4: ((0, 1, 2), (0, 2, 1), (1, 2, 0)),
    3: ((0, None, 1), (None, 1, 0), (None, 0, 1)),
    2: ((None, None, 0),),
}
# This many random rows are compared with the last one.
CHECKED_ROWS = 24
NO_PAIRS = "it does not rotate pairs of channels"
IRREGULAR = "its angles depend on more than the position of a token"
# The fields of a term in a row. The offset leads from the channel that is written to the one that is read.
FIELDS = 3
OFFSET, COLUMN, FACTOR = range(FIELDS)
TERMS_PER_CHANNEL = 2


def decode(tracer: Tracer, region: Region) -> tuple[Pattern, tuple[Table, ...]]:
    """Return the region's pattern, and the tables that it reads.

    Raises:
        NotRopeError: The region is no rotation.
        RunError: A shape or a constant could not be evaluated.
    """
    rank = len(tracer.evaluation.shape(region.y))
    # The channels are on y's last axis, or failing that on an earlier one.
    for axis in range(rank - 1, 0, -1):
        rows = _Rows(tracer, region, axis)
        if rows.has_pairs():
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
        # A row is known by its coordinates on the other axes, which have these lengths.
        self._lengths = np.delete(self._shape, axis)
        self._last = self._lengths - 1

    def _terms(self, rows: np.ndarray, channels: np.ndarray) -> Terms:
        """Return the terms of these channels in `rows`, `[count, axes]`, by row, channel and element."""
        index = list(rows.T[..., None])
        index.insert(self._axis, channels)
        terms = self._tracer.terms(self._region, np.ravel_multi_index(index, self._shape).ravel())
        return terms.where(np.lexsort((terms.element, terms.sample)))

    def has_pairs(self) -> bool:
        """Trace the last row, and tell whether it mixes as many elements of x as it has channels."""
        if not math.prod(self._shape):
            return False
        self._last_terms = self._terms(self._last[None], np.arange(self._channels))
        elements_read = len(np.unique(self._last_terms.element))
        return elements_read == self._channels and len(self._last_terms.sample) > self._channels

    def pattern(self) -> tuple[Pattern, tuple[Table, ...]]:
        """Return the pattern and its tables. `has_pairs` must have been called first."""
        table_numbers = [
            number for number in dict.fromkeys(self._last_terms.table.tolist()) if number != NO_TABLE
        ]
        if not table_numbers:
            raise NotRopeError(NO_PAIRS)
        varying, prefix = self._varying_axes()
        rotated_lengths = (self._lengths - prefix)[varying]
        forms = {number: self._form(number, math.prod(rotated_lengths)) for number in table_numbers}

        random_rows = np.random.default_rng(0).integers(0, self._lengths, (CHECKED_ROWS, len(self._lengths)))
        first_row = np.zeros_like(self._last)
        first_rotated_row = np.minimum(prefix, self._last)
        rows = np.array([self._last, first_row, first_rotated_row, *random_rows])
        terms = self._terms(rows, np.arange(self._channels))
        is_in_place = self._is_in_place(rows, terms)
        description = self._common_description(rows, terms, forms, varying, prefix)

        size = self._tracer.evaluation.step.size
        roles = _roles(rotated_lengths.tolist(), size)
        pattern = _paired(description, tuple(forms.values()), _merged(roles))
        if is_in_place and self._axis == len(self._shape) - 1:
            role_by_axis = dict[int, object](zip(varying, roles, strict=True))
            arrangement = _arrangement(self._shape, pattern.head_dim, role_by_axis, size)
            pattern = replace(pattern, arrangement=arrangement)
        tables = tuple(self._tracer.tables[number] for number in table_numbers)
        return replace(pattern, has_prefix=bool(prefix.any())), tables

    def _is_in_place(self, rows: np.ndarray, terms: Terms) -> bool:
        """Tell whether x has y's shape, and each of these rows of y reads only the same row of x."""
        if self._tracer.evaluation.shape(self._region.x) != self._shape:
            return False
        rows_read = np.delete(np.unravel_index(terms.element, self._shape), self._axis, axis=0).T
        return np.array_equal(rows_read, rows[terms.sample // self._channels])

    def _common_description(
        self,
        rows: np.ndarray,
        terms: Terms,
        forms: dict[int, TableForm],
        varying: list[int],
        prefix: np.ndarray,
    ) -> np.ndarray:
        """Return the description that all these rows share past the prefix, or raise NotRopeError."""
        rotated_lengths = (self._lengths - prefix)[varying]
        row_of_term, channel = np.divmod(terms.sample, self._channels)
        by_channel = terms._replace(sample=channel)

        descriptions = []
        for index, row in enumerate(rows):
            if (row < prefix).any():
                continue
            table_row = 0
            if varying:
                table_row = int(np.ravel_multi_index(tuple((row - prefix)[varying]), rotated_lengths))
            descriptions.append(self._description(by_channel.where(row_of_term == index), forms, table_row))

        first, *others = descriptions
        if not all(np.array_equal(other, first) for other in others):
            raise NotRopeError(IRREGULAR)
        return first

    def _varying_axes(self) -> tuple[list[int], np.ndarray]:
        """Return the axes along which the table's row changes, and the length of the prefix on every axis."""
        rotated_channel = self._last_terms.sample[self._last_terms.table != NO_TABLE][:1]
        varying = []
        prefix = np.zeros_like(self._lengths)
        for axis, length in enumerate(self._lengths):
            # One channel is followed along the whole of this axis.
            rows = np.tile(self._last, (length, 1))
            rows[:, axis] = np.arange(length)
            terms = self._terms(rows, rotated_channel)
            scaled = terms.where(terms.table != NO_TABLE)
            _, first_term_of_row = np.unique(scaled.sample, return_index=True)
            prefix[axis] = scaled.sample[0]

            passed = terms.where(terms.sample < prefix[axis])
            rest_is_rotated = len(first_term_of_row) == length - prefix[axis]
            prefix_is_unchanged = np.array_equal(passed.factor, np.ones(prefix[axis]))
            if not (rest_is_rotated and prefix_is_unchanged):
                raise NotRopeError("it rotates only some tokens, and not all that follow a prefix")
            if prefix[axis] > 0 or np.ptp(scaled.entry[first_term_of_row]) > 0:
                varying.append(axis)
        return varying, prefix

    def _form(self, table_number: int, row_count: int) -> TableForm:
        """Return how to lay a table out as `row_count` rows of columns."""
        shape = self._tracer.tables[table_number].shape(self._tracer.evaluation)
        if not shape or math.prod(shape) % row_count:
            raise NotRopeError(IRREGULAR)

        # The axes of the columns are those that change within one row of y.
        coordinates = np.unravel_index(self._last_terms.entry[self._last_terms.table == table_number], shape)
        column_axes = [axis for axis in range(len(shape)) if np.ptp(coordinates[axis]) > 0]
        row_axes = [axis for axis in range(len(shape)) if axis not in column_axes]
        order = (*row_axes, *column_axes)
        long_axes = [axis for axis in order if shape[axis] > 1]
        is_in_order = long_axes == sorted(long_axes)
        return TableForm(None if is_in_order else order, math.prod(shape) // row_count)

    def _description(self, terms: Terms, forms: dict[int, TableForm], table_row: int) -> np.ndarray:
        """Describe one row as `[channels, 2, fields]`. A channel's missing term has a factor of 0."""
        term_counts = np.bincount(terms.sample, minlength=self._channels)
        elements, channel_read = np.unique(terms.element, return_inverse=True)
        if term_counts.min() < 1 or term_counts.max() > TERMS_PER_CHANNEL or len(elements) != self._channels:
            raise NotRopeError(NO_PAIRS)

        # The columns are counted through all the tables, one table after another.
        column = np.full(len(channel_read), NO_TABLE)
        first_column = 0
        for number, form in forms.items():
            uses_table = terms.table == number
            shape = self._tracer.tables[number].shape(self._tracer.evaluation)
            entry = form.columns_last(terms.entry[uses_table], shape)
            if (entry // form.width != table_row).any():
                raise NotRopeError(IRREGULAR)
            column[uses_table] = first_column + entry % form.width
            first_column += form.width

        first_term_of_channel = np.cumsum(term_counts) - term_counts
        place_in_channel = np.arange(len(channel_read)) - first_term_of_channel[terms.sample]
        offset = channel_read - terms.sample
        description = np.zeros((self._channels, TERMS_PER_CHANNEL, FIELDS))
        description[terms.sample, place_in_channel] = np.stack([offset, column, terms.factor], axis=-1)
        return description


def _paired(description: np.ndarray, forms: tuple[TableForm, ...], rows: Rows) -> Pattern:
    """Return the pattern of one head, from the description of a row that may hold several."""
    head = _first_head(description)
    outputs = _outputs_by_pair(head)
    read = tuple(sorted(outputs))
    pairs_overlap = len(np.unique(read)) != 2 * len(read)
    if pairs_overlap or any(len(channels) != 2 for channels in outputs.values()):
        raise NotRopeError(NO_PAIRS)
    write = tuple((outputs[pair][0], outputs[pair][1]) for pair in read)

    def entries(output: int, source: int, sign: int = 1) -> Entries:
        terms = head[[pair[output] for pair in write], source]
        columns = terms[:, COLUMN].astype(int)
        factors = sign * terms[:, FACTOR]
        return Entries(tuple(columns.tolist()), tuple(factors.tolist()))

    # A rotation gives y0 = x0 cos - x1 sin, and y1 = x0 sin + x1 cos.
    cos = (entries(output=0, source=0), entries(output=1, source=1))
    sin = (entries(output=1, source=0), entries(output=0, source=1, sign=-1))
    return Pattern(len(head), read, write, cos, sin, forms, rows)


def _first_head(description: np.ndarray) -> np.ndarray:
    """Return the shortest part of a row's description that the rest only repeats."""
    channels = len(description)

    def repeats_every(length: int) -> bool:
        if channels % length != 0:
            return False
        heads = description.reshape(-1, length, TERMS_PER_CHANNEL, FIELDS)
        return bool((heads == heads[0]).all())

    head_dim = next(filter(repeats_every, range(2, channels + 1)), None)
    if head_dim is None:
        raise NotRopeError("it has no pair of channels with finite factors")
    return description[:head_dim]


def _outputs_by_pair(head: np.ndarray) -> dict[tuple[int, int], list[int]]:
    """Return, for each pair of channels that is read, the channels that are written from it."""
    outputs: dict[tuple[int, int], list[int]] = {}
    for output, terms in enumerate(head):
        has_table = (terms[:, COLUMN] != NO_TABLE) & (terms[:, FACTOR] != 0)
        has_second_term = terms[1, FACTOR] != 0
        first, second = (output + terms[:, OFFSET].astype(int)).tolist()
        if has_table.all() and 0 <= first < second < len(head):
            outputs.setdefault((first, second), []).append(output)
        elif has_table.any() or has_second_term:
            raise NotRopeError(NO_PAIRS)
    return outputs


def _roles(lengths: list[int], size: Size) -> Rows:
    """Name the axes along which the angles change, by their lengths: batch, tokens, or else the length."""
    may_be_batch = size.batch > 1 and size.batch in lengths and (len(lengths) > 1 or size.tokens == 1)
    batch_axis = lengths.index(size.batch) if may_be_batch else None

    token_axes = [axis for axis in range(len(lengths)) if axis != batch_axis]
    if len(token_axes) > 1 and math.prod(lengths[axis] for axis in token_axes) != size.tokens:
        # Only one of them is the tokens: the last that has their number, or else the last of the longest.
        token_axes = [max(token_axes, key=lambda axis: (lengths[axis] == size.tokens, lengths[axis], axis))]
    if size.tokens == 1 and not size.grid:
        token_axes = []

    roles: list[Literal["batch", "tokens"] | int] = list(lengths)
    if batch_axis is not None:
        roles[batch_axis] = "batch"
    for axis in token_axes:
        roles[axis] = "tokens"
    return tuple(roles)


def _merged(roles: Rows) -> Rows:
    """Merge neighbouring token axes into one, since a grid's rows and columns are both tokens."""
    merged: Rows = ()
    for role in roles:
        continues_tokens = role == "tokens" and merged[-1:] == ("tokens",)
        if not continues_tokens:
            merged += (role,)
    if merged.count("tokens") > 1:
        raise NotRopeError(IRREGULAR)
    return merged


def _arrangement(
    shape: tuple[int, ...], head_dim: int, roles: dict[int, object], size: Size
) -> Arrangement | None:
    """Return the known arrangement that fits y's shape and the roles of its axes, if any does."""
    is_packed = shape[-1] != head_dim
    rank = len(shape) + 1 if is_packed else len(shape)
    token_axes = [axis for axis, role in roles.items() if role == "tokens"]
    batch_axes = [axis for axis, role in roles.items() if role == "batch"]

    def fits(axes: Axes) -> bool:
        batch, heads, tokens = axes
        tokens_fit = token_axes == [tokens] if token_axes else shape[tokens] == 1
        batch_fits = not batch_axes or batch_axes == [batch]
        heads_fit = not is_packed or heads == len(shape) - 1
        return tokens_fit and batch_fits and heads_fit

    def has_the_batch_size(axes: Axes) -> bool:
        batch, _, _ = axes
        return size.batch == (1 if batch is None else shape[batch])

    fitting = [axes for axes in ARRANGEMENTS.get(rank, ()) if fits(axes)]
    # Heads may pass for the batch only as long as the tables are the same for all of it.
    best = [axes for axes in fitting if has_the_batch_size(axes)] or fitting
    return Arrangement(best[0], is_packed) if best else None
