"""Follows elements of a region's result back to its input: each is a sum of terms, element x table entry x
factor.

Only indices are followed, so the answer is exact, and holds whatever the tables contain.
"""

import math
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rope_export.detect.rotations import fused
from rope_export.detect.rotations.regions import CONTRACTIONS, MAX_PERMUTED, MOVES, PAIR, SUMS, VIEWS, Region
from rope_export.detect.tables.table import Table, fused_tables, unexpanded
from rope_export.onnx_files.dataflow import value_inputs
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.runtimes.weightless.evaluator import Evaluation

NO_TABLE = -1
Shape = tuple[int, ...]


class NotRopeError(Exception):
    """The message completes "It was left alone because ..."."""


class Terms(NamedTuple):
    """One entry for each term. Indices are flat."""

    # Which of the elements that were asked for it adds to.
    sample: np.ndarray
    element: np.ndarray
    table: np.ndarray
    entry: np.ndarray
    factor: np.ndarray

    def where(self, kept: np.ndarray) -> "Terms":
        return Terms(*(field[kept] for field in self))

    @classmethod
    def of(cls, elements: np.ndarray) -> "Terms":
        """Each element as it stands."""
        count = len(elements)
        return cls(np.arange(count), elements, np.full(count, NO_TABLE), np.zeros(count, int), np.ones(count))

    @classmethod
    def joined(cls, parts: Sequence["Terms"]) -> "Terms":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Tracer:
    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation
        self._content = evaluation.flow.content
        # `Terms.table` counts in this.
        self.tables: list[Table] = []
        self._origins: dict[ir.Node, list[np.ndarray]] = {}

    def terms(self, region: Region, elements: np.ndarray) -> Terms:
        pending = {region.y: [Terms.of(elements)]}
        for node in region.nodes:
            for output in (value for value in node.outputs if value in pending):
                for value, terms in self._through(node, output, Terms.joined(pending.pop(output))):
                    pending.setdefault(value, []).append(terms)
        return Terms.joined(pending[region.x])

    def _through(self, node: ir.Node, output: ir.Value, terms: Terms) -> Iterator[tuple[ir.Value, Terms]]:
        name = operator(node)
        shape = self.evaluation.shape
        content = [value for value in value_inputs(node) if value in self._content]
        if name in (*VIEWS, "Neg"):
            yield content[0], terms._replace(factor=-terms.factor) if name == "Neg" else terms
        elif name in MOVES:
            yield from self.moved(node, output, terms)
        elif name in SUMS:
            for at, value in ((at, each) for at, each in enumerate(node.inputs) if each and each in content):
                sign = -1 if name == "Sub" and at else 1
                element = _flat(np.unravel_index(terms.element, shape(output)), shape(value))
                yield value, terms._replace(element=element, factor=sign * terms.factor)
        elif name in fused.ROTARY_OPERATORS:
            yield content[0], self._rotated(node, terms)
        else:
            yield content[0], self._multiplied(node, content[0], terms)

    def moved(self, node: ir.Node, output: ir.Value, terms: Terms) -> Iterator[tuple[ir.Value, Terms]]:
        """The operator itself runs, on the numbers of the elements."""
        places = range(len(node.inputs))[MOVES[operator(node)]]
        held = {at: value for at in places if (value := node.inputs[at])}
        shapes = [self.evaluation.shape(value) for value in held.values()]
        starts = np.cumsum([0, *map(math.prod, shapes)])
        if node not in self._origins:
            numbers = (
                np.arange(*starts[i : i + 2], dtype=np.int32).reshape(each) for i, each in enumerate(shapes)
            )
            inputs = [
                next(numbers) if at in held else self.evaluation.value(value) if value else None
                for at, value in enumerate(node.inputs)
            ]
            self._origins[node] = self.evaluation.apply(node, inputs)
        moved = self._origins[node][output.index() or 0]
        origins = moved[np.unravel_index(terms.element, moved.shape)].astype(np.int64)
        for value, start, end in zip(held.values(), starts, starts[1:], strict=False):
            own = terms._replace(element=origins - start).where((start <= origins) & (origins < end))
            if value in self._content:
                yield value, own
            elif len(own.sample) and self.evaluation.value(value).ravel()[own.element].any():
                raise NotRopeError("it mixes constants in")

    def _multiplied(self, node: ir.Node, value: ir.Value, terms: Terms) -> Terms:
        """A product, a sum over axes, or both, each seen as an Einsum."""
        shape = self.evaluation.shape
        operands = [value] if operator(node) == "ReduceSum" else list(filter(None, node.inputs))
        *labels, result = self._labels(node, [len(shape(each)) for each in operands])
        lengths: dict[str, int] = {}
        for operand, letters in zip(operands, labels, strict=True):
            lengths |= {
                c: n for c, n in zip(letters, shape(operand), strict=True) if n > 1 or c not in lengths
            }
        summed = [letter for letter in lengths if letter not in result]
        count = math.prod(lengths[letter] for letter in summed)
        other = next((each for each in operands if each is not value), None)
        signs = None if other is None else self._as_factors(other)
        if count > (PAIR if signs is None else MAX_PERMUTED):
            raise NotRopeError("it adds up more than two channels")
        terms = terms.where(np.arange(len(terms.sample)).repeat(count))
        axes = [*result, *summed]
        flat = terms.element * count + np.arange(len(terms.element)) % count
        index = dict(zip(axes, np.unravel_index(flat, [lengths[letter] for letter in axes]), strict=True))

        def element_of(operand: ir.Value, stripped: ir.Value) -> np.ndarray:
            own = [index[letter] for letter in labels[operands.index(operand)]]
            return _flat(own, shape(stripped)) + np.zeros_like(flat)

        terms = terms._replace(element=element_of(value, value))
        if other is None:
            return terms
        if signs is not None:
            terms = terms._replace(factor=terms.factor * signs.ravel()[element_of(other, other)])
            return terms.where(terms.factor != 0)
        return self._scaled(terms, Table(unexpanded(other)), element_of(other, unexpanded(other)))

    def _labels(self, node: ir.Node, ranks: list[int]) -> list[str]:
        """A letter for each axis of each operand, and then of the result."""
        name = operator(node)
        leading = string.ascii_uppercase[: max(ranks)]
        if name == "ReduceSum":
            given = input_at(node, 1)
            axes = self.evaluation.value(given).ravel() if given else node.attributes.get_ints("axes")
            summed = {leading[axis] for axis in (range(ranks[0]) if axes is None else axes)}
            return [leading, "".join(letter for letter in leading if letter not in summed)]
        equation = (
            node.attributes.get_string("equation", "...ik,...kj->...ij")
            if name in CONTRACTIONS
            else "...,...->..."
        )
        given_terms = equation.replace(" ", "").replace("->", ",").split(",")
        if len(given_terms) != 3 or any(
            len(t.replace("...", "")) > r for t, r in zip(given_terms, ranks, strict=False)
        ):
            raise NotRopeError("its product has a form that is not known here")
        spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
        open_axes = [
            rank - len(term.replace("...", "")) for term, rank in zip(given_terms, ranks, strict=False)
        ]
        open_axes.append(max(open_axes))
        return [
            term.replace("...", spare[:count][::-1])
            for term, count in zip(given_terms, open_axes, strict=True)
        ]

    def _as_factors(self, value: ir.Value) -> np.ndarray | None:
        """A scalar, or signs. Anything else is a table."""
        if value in self.evaluation.flow.from_elements:
            return None
        is_scalar = math.prod(self.evaluation.shape(value)) == 1
        if not is_scalar and value in self.evaluation.flow.dependent:
            return None
        array = self.evaluation.value(value).astype(np.float64)
        return array if is_scalar or np.allclose(array, array.round().clip(-1, 1), 0, 1e-6) else None

    def _scaled(self, terms: Terms, table: Table, entry: np.ndarray) -> Terms:
        if (terms.table != NO_TABLE).any():
            raise NotRopeError("it multiplies a channel by two tables")
        if table not in self.tables:
            self.tables.append(table)
        return terms._replace(table=np.full(len(entry), self.tables.index(table)), entry=entry)

    def _rotated(self, node: ir.Node, terms: Terms) -> Terms:
        layout = fused.layout_of(node, self.evaluation)
        (cos, sin) = fused_tables(node)
        shape = self.evaluation.shape(node.outputs[0])
        channel = terms.element % layout.head_dim
        passed = terms.where(channel >= layout.width)
        terms = terms.where(channel < layout.width)
        index = np.unravel_index(terms.element, shape)
        channel = terms.element % layout.head_dim
        pair = layout.column_pairs[channel]
        signs = layout.column_signs[channel]
        partner = terms.element + np.where(signs < 0, layout.read[1][pair], layout.read[0][pair]) - channel
        if cos.shape(self.evaluation)[-2:] != (shape[-2], layout.pairs):
            raise NotRopeError("its tables do not have a row for each token")
        entry = _flat([index[0], index[-2], pair], cos.shape(self.evaluation))
        crossed = terms._replace(element=partner, factor=terms.factor * signs)
        return Terms.joined([passed, self._scaled(terms, cos, entry), self._scaled(crossed, sin, entry)])


def _flat(index: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """In an array that is broadcast to the one that `index` is for."""
    own = index[len(index) - len(shape) :]
    return np.ravel_multi_index([at * (length > 1) for at, length in zip(own, shape, strict=True)], shape)
