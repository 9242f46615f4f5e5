"""Follows elements of a region's result y back to its input x.

Each element of y is a sum of terms, and a term is an element of x times a table entry times a factor. Only
indices are followed, so the answer is exact, and holds whatever the tables contain.
"""

import math
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import (
    CONTRACTIONS,
    MAX_PERMUTED,
    MOVES,
    PAIR,
    SUMS,
    VIEWS,
    Region,
    content_inputs,
)
from rope_export.detect.tables.table import Table, fused_tables, unexpanded
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.runtimes.weightless.evaluator import Evaluation

NO_TABLE = -1
# A constant counts as signs if every entry is this close to -1, 0 or 1.
SIGN_TOLERANCE = 1e-6
Shape = tuple[int, ...]


class NotRopeError(Exception):
    """The message completes "It was left alone because ..."."""


class Terms(NamedTuple):
    """A list of terms, as arrays that have one entry for each term. Indices are flat."""

    # Which of the elements that were asked for it adds to.
    sample: np.ndarray
    # The element that it reads, in the value that the tracing has reached.
    element: np.ndarray
    # The number of its table in `Tracer.tables`, or NO_TABLE, and its entry in that table.
    table: np.ndarray
    entry: np.ndarray
    factor: np.ndarray

    def where(self, kept: np.ndarray) -> "Terms":
        """Return the terms that a mask or an array of indices selects."""
        return Terms(*(field[kept] for field in self))

    @classmethod
    def of(cls, elements: np.ndarray) -> "Terms":
        """Return one term for each element, which is that element as it stands."""
        count = len(elements)
        return cls(
            sample=np.arange(count),
            element=elements,
            table=np.full(count, NO_TABLE),
            entry=np.zeros(count, int),
            factor=np.ones(count),
        )

    @classmethod
    def joined(cls, parts: Sequence["Terms"]) -> "Terms":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Tracer:
    """Traces elements back through regions, at the sizes of one evaluation."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self._flow = evaluation.flow
        # `Terms.table` is an index into this list.
        self.tables: list[Table] = []
        # For each output of a node that moves elements, the number of the input element at each place.
        self._origins: dict[ir.Node, list[np.ndarray]] = {}

    def terms(self, region: Region, elements: np.ndarray) -> Terms:
        """Return the terms in x that add up to these flat elements of y.

        Raises:
            NotRopeError: The region does something that no rotation does.
            RunError: A shape or a constant could not be evaluated.
        """
        pending = {region.y: [Terms.of(elements)]}
        for node in region.nodes:
            for output in node.outputs:
                if output not in pending:
                    continue
                output_terms = Terms.joined(pending.pop(output))
                for value, terms in self._through(node, output, output_terms):
                    pending.setdefault(value, []).append(terms)
        return Terms.joined(pending[region.x])

    def _through(self, node: ir.Node, output: ir.Value, terms: Terms) -> Iterator[tuple[ir.Value, Terms]]:
        """Take terms in a node's output one step back, and yield each content input with its terms."""
        name = operator(node)
        content = content_inputs(node, self._flow)
        if name in VIEWS:
            yield content[0], terms
        elif name == "Neg":
            yield content[0], terms._replace(factor=-terms.factor)
        elif name in MOVES:
            yield from self._moved(node, output, terms)
        elif name in SUMS:
            yield from self._added(node, output, terms)
        elif name in fused.ROTARY_OPERATORS:
            yield content[0], self._rotated(node, terms)
        else:
            yield content[0], self._multiplied(node, content[0], terms)

    def _added(self, node: ir.Node, output: ir.Value, terms: Terms) -> Iterator[tuple[ir.Value, Terms]]:
        """Take terms back through a sum or a difference, whose inputs may be broadcast."""
        shape = self.evaluation.shape
        for index, value in enumerate(node.inputs):
            if value is None or value not in self._flow.content:
                continue
            sign = -1 if operator(node) == "Sub" and index > 0 else 1
            element = _flat_index(np.unravel_index(terms.element, shape(output)), shape(value))
            yield value, terms._replace(element=element, factor=sign * terms.factor)

    def _moved(self, node: ir.Node, output: ir.Value, terms: Terms) -> Iterator[tuple[ir.Value, Terms]]:
        """Take terms back through a node that moves elements, by running it on the elements' numbers."""
        indices = range(len(node.inputs))[MOVES[operator(node)]]
        sources = {index: value for index, value in enumerate(node.inputs) if value and index in indices}
        shapes = [self.evaluation.shape(value) for value in sources.values()]
        # The elements are numbered through all the sources, one source after another.
        starts = np.cumsum([0, *map(math.prod, shapes)])
        if node not in self._origins:
            numbered = {
                index: np.arange(start, end, dtype=np.int32).reshape(shape)
                for index, shape, start, end in zip(sources, shapes, starts, starts[1:], strict=False)
            }
            self._origins[node] = self._run_with(node, numbered)

        moved = self._origins[node][output.index() or 0]
        origins = moved[np.unravel_index(terms.element, moved.shape)].astype(np.int64)
        for value, start, end in zip(sources.values(), starts, starts[1:], strict=False):
            is_from_value = (start <= origins) & (origins < end)
            value_terms = terms._replace(element=origins - start).where(is_from_value)
            if value in self._flow.content:
                yield value, value_terms
            elif len(value_terms.sample) and self.evaluation.value(value).ravel()[value_terms.element].any():
                raise NotRopeError("it puts constants among the channels")

    def _run_with(self, node: ir.Node, replacements: dict[int, np.ndarray]) -> list[np.ndarray]:
        """Run the node with these arrays in place of the inputs at their indices."""
        inputs: list[np.ndarray | None] = []
        for index, value in enumerate(node.inputs):
            if index in replacements:
                inputs.append(replacements[index])
            else:
                inputs.append(self.evaluation.value(value) if value else None)
        return self.evaluation.apply(node, inputs)

    def _multiplied(self, node: ir.Node, value: ir.Value, terms: Terms) -> Terms:
        """Take terms back to `value` through a product, a sum over axes, or both, each seen as an Einsum."""
        shape = self.evaluation.shape
        operands = [value] if operator(node) == "ReduceSum" else list(filter(None, node.inputs))
        shapes = [shape(operand) for operand in operands]
        *operand_labels, result_labels = self._labels(node, list(map(len, shapes)))
        lengths = _lengths_by_label(operand_labels, shapes)
        summed_labels = [label for label in lengths if label not in result_labels]
        addends = math.prod(lengths[label] for label in summed_labels)

        multiplier = next((operand for operand in operands if operand is not value), None)
        factors = None if multiplier is None else self._as_factors(multiplier)
        most_addends = PAIR if factors is None else MAX_PERMUTED
        if addends > most_addends:
            raise NotRopeError("it adds up more than two channels")

        # Each term becomes one for each addend, with a coordinate on every axis of the Einsum.
        terms = terms.where(np.arange(len(terms.sample)).repeat(addends))
        labels = [*result_labels, *summed_labels]
        flat = terms.element * addends + np.arange(len(terms.element)) % addends
        unravelled = np.unravel_index(flat, [lengths[label] for label in labels])
        coordinates = dict(zip(labels, unravelled, strict=True))

        def element_of(operand: ir.Value, stored: ir.Value) -> np.ndarray:
            """Return each term's element in `stored`, which is the operand or what is expanded to it."""
            index = [coordinates[label] for label in operand_labels[operands.index(operand)]]
            # The zeros give a scalar's one index to every term.
            return _flat_index(index, shape(stored)) + np.zeros_like(flat)

        terms = terms._replace(element=element_of(value, value))
        if multiplier is None:
            return terms
        if factors is not None:
            terms = terms._replace(factor=terms.factor * factors.ravel()[element_of(multiplier, multiplier)])
            return terms.where(terms.factor != 0)
        table = unexpanded(multiplier)
        return self._scaled(terms, Table(table), element_of(multiplier, table))

    def _labels(self, node: ir.Node, ranks: list[int]) -> list[str]:
        """Return the node's Einsum labels: a letter for each axis of each operand, and then of the result."""
        if operator(node) in CONTRACTIONS:
            return _spelt_out(node.attributes.get_string("equation", "...ik,...kj->...ij"), ranks)
        if operator(node) != "ReduceSum":
            return _spelt_out("...,...->...", ranks)

        [rank] = ranks
        labels = string.ascii_uppercase[:rank]
        axes_input = input_at(node, 1)
        axes = self.evaluation.value(axes_input).ravel() if axes_input else node.attributes.get_ints("axes")
        summed = set(labels) if axes is None else {labels[axis] for axis in axes}
        return [labels, "".join(label for label in labels if label not in summed)]

    def _as_factors(self, value: ir.Value) -> np.ndarray | None:
        """Return the value if it is a scalar or holds only signs, or None if it is a table."""
        if value in self._flow.from_elements:
            return None
        is_scalar = math.prod(self.evaluation.shape(value)) == 1
        if not is_scalar and value in self._flow.dependent:
            return None

        array = self.evaluation.value(value).astype(np.float64)
        if is_scalar or np.allclose(array, array.round().clip(-1, 1), rtol=0, atol=SIGN_TOLERANCE):
            return array
        return None

    def _scaled(self, terms: Terms, table: Table, entry: np.ndarray) -> Terms:
        """Return the terms, each multiplied by its entry of the table."""
        if (terms.table != NO_TABLE).any():
            raise NotRopeError("it multiplies a channel by two tables")
        if table not in self.tables:
            self.tables.append(table)
        return terms._replace(table=np.full(len(entry), self.tables.index(table)), entry=entry)

    def _rotated(self, node: ir.Node, terms: Terms) -> Terms:
        """Take terms back through a fused rotary operator: each rotated one becomes a cos and a sin term."""
        layout = fused.layout_of(node, self.evaluation)
        cos, sin = fused_tables(node)
        shape = self.evaluation.shape(node.outputs[0])
        is_rotated = terms.element % layout.head_dim < layout.width
        passed = terms.where(~is_rotated)
        rotated = terms.where(is_rotated)

        index = np.unravel_index(rotated.element, shape)
        channel = rotated.element % layout.head_dim
        pair = layout.column_pairs[channel]
        signs = layout.column_signs[channel]
        partner_channel = np.where(signs < 0, layout.read[1][pair], layout.read[0][pair])
        crossed = rotated._replace(
            element=rotated.element + partner_channel - channel, factor=rotated.factor * signs
        )

        table_shape = cos.shape(self.evaluation)
        if table_shape[-2:] != (shape[-2], layout.pairs):
            raise NotRopeError("its tables do not have a row for each token")
        entry = _flat_index([index[0], index[-2], pair], table_shape)
        return Terms.joined([passed, self._scaled(rotated, cos, entry), self._scaled(crossed, sin, entry)])


def _spelt_out(equation: str, ranks: list[int]) -> list[str]:
    """Return the labels of an equation's two operands and its result, with spare letters for each "..."."""
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    ellipsis_ranks = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=False)]
    if len(parts) != 3 or any(rank < 0 for rank in ellipsis_ranks):
        raise NotRopeError("rope-export cannot follow this form of matrix product")

    result_ellipsis_rank = max(ellipsis_ranks)
    ellipsis_ranks.append(result_ellipsis_rank)
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    # The letters are reversed, since broadcasting lines axes up from the last.
    return [part.replace("...", spare[:rank][::-1]) for part, rank in zip(parts, ellipsis_ranks, strict=True)]


def _lengths_by_label(operand_labels: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    """Return the length of each axis of an Einsum, once its operands are broadcast."""
    lengths: dict[str, int] = {}
    for labels, shape in zip(operand_labels, shapes, strict=True):
        axes = zip(labels, shape, strict=True)
        lengths |= {label: length for label, length in axes if length > 1 or label not in lengths}
    return lengths


def _flat_index(index: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """Return flat indices in an array of this shape, which is broadcast to the array that `index` is for."""
    trailing = index[len(index) - len(shape) :]
    coordinates = [
        coordinate if length > 1 else np.zeros_like(coordinate)
        for coordinate, length in zip(trailing, shape, strict=True)
    ]
    return np.ravel_multi_index(coordinates, shape)
