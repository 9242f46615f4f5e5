"""Follows single elements of q, k or v back to their projection, or to an input of the graph.

That a rotation lies on the way does not yet say that every head goes through it, each with its own token.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rope_export.detect.attention import FUSED_ATTENTION, PRODUCTS
from rope_export.detect.regions import MOVES, VIEWS
from rope_export.detect.rotations import Rotation
from rope_export.detect.tables import Fingerprints, Table
from rope_export.detect.terms import NO_TABLE, Terms, Tracer
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.runtimes.operators import form_of
from rope_export.runtimes.partial import Evaluation

UNKNOWN = -1
FOLLOWED_ELEMENTS, FEWEST_VECTORS = 2**14, 8


@dataclass(frozen=True)
class Routes:
    """Each is `[vectors, channels]`."""

    # The followed elements themselves.
    start: np.ndarray
    # How many channels of a head the rotation on its way turns, or 0 without one.
    width: np.ndarray
    # Equal for elements that got the same row of the same tables, and for those of one token's projection.
    table_row: np.ndarray
    token: np.ndarray
    # Which element of which of the graph's inputs, where there is no projection on the way.
    element: np.ndarray
    input: np.ndarray

    @property
    def rotated(self) -> np.ndarray:
        return self.width > 0

    @property
    def is_known(self) -> np.ndarray:
        """For each vector. One from the past, or from an operator that is not followed, is not."""
        return (self.rotated | (self.token != UNKNOWN)).all(axis=1)


class RouteFinder:
    """Its methods raise RunError or NotRopeError where the way cannot be followed."""

    def __init__(self, evaluation: Evaluation, rotations: Iterable[Rotation]) -> None:
        self.evaluation, self._flow = evaluation, evaluation.flow
        self._ending_at = {each.region.y: each for each in rotations if each.region}
        self._fingerprints = Fingerprints([evaluation])

    def form(self, values: Sequence[ir.Value]) -> Hashable:
        """The same for layers whose elements take the same ways."""
        nodes = upstream(values, inputs_of=lambda node: [] if _projects(node) else self._content(node))
        numbers = {value: at for at, value in enumerate(v for node in nodes for v in node.outputs)}

        def operand(node: ir.Node, value: ir.Value) -> Hashable:
            if value in self._flow.content:
                return numbers.get(value)
            return self._fingerprints.of(Table(value)) if operator(node) in MOVES else None

        forms = (
            self.evaluation.shape(node.outputs[0])
            if _projects(node)
            else (form_of(node), tuple(operand(node, value) for value in value_inputs(node)))
            for node in nodes
        )
        return *forms, *((numbers.get(value), self.evaluation.shape(value)) for value in values)

    def follow(self, value: ir.Value, channel_axis: int) -> Routes:
        """Some whole vectors: the first, the last, and others at random."""
        shape, tracer = self.evaluation.shape(value), Tracer(self.evaluation)
        channels, others = shape[channel_axis], np.delete(shape, channel_axis)
        count = max(FOLLOWED_ELEMENTS // channels, FEWEST_VECTORS)
        vectors = np.unique(
            [0, others.prod() - 1, *np.random.default_rng(0).integers(others.prod(), size=count)]
        )
        index = [each[:, None] for each in np.unravel_index(vectors, others)]
        index.insert(channel_axis % len(shape), np.arange(channels))
        elements = np.ravel_multi_index(index, shape)
        width, *unknown = (np.full(elements.shape, each) for each in (0, *[UNKNOWN] * 4))
        routes = Routes(elements, width, *unknown)
        pending = {value: [Terms.of(elements.ravel())]}
        while made := [(self._flow.order[node], each) for each in pending if (node := each.producer())]:
            latest = max(made, key=lambda each: each[0])[1]
            for earlier, terms in self._back(tracer, latest, Terms.joined(pending.pop(latest)), routes):
                if len(terms.sample) and earlier in self._flow.content:
                    pending.setdefault(earlier, []).append(terms)
        for at, source in enumerate(value.graph.inputs if value.graph else ()):
            for terms in pending.get(source, ()):
                routes.element.flat[terms.sample], routes.input.flat[terms.sample] = terms.element, at
        return routes

    def _back(
        self, tracer: Tracer, value: ir.Value, terms: Terms, routes: Routes
    ) -> Iterator[tuple[ir.Value, Terms]]:
        node, shape = value.producer(), self.evaluation.shape
        assert node is not None
        name, content = operator(node), self._content(node)
        if (rotation := self._ending_at.get(value)) and rotation.region:
            inner = tracer.terms(rotation.region, terms.element)
            inner = inner.where(np.unique(inner.sample, return_index=True)[1])
            samples, scaled = terms.sample[inner.sample], inner.table != NO_TABLE
            routes.width.flat[samples[scaled]] = 2 * len(rotation.pattern.read)
            routes.table_row.flat[samples[scaled]] = self._table_rows(tracer, rotation, inner.where(scaled))
            yield rotation.region.x, Terms.of(inner.element)._replace(sample=samples)
        elif _projects(node):
            if (
                node.inputs[0] in content
                and node.inputs[1] not in content
                and ("MatMul" in name or "Conv" in name)
            ):
                axis, index = 1 if "Conv" in name else -1, list(np.unravel_index(terms.element, shape(value)))
                index[axis] = 0 * index[axis]
                routes.token.flat[terms.sample] = self._own(node, np.ravel_multi_index(index, shape(value)))
        elif name in MOVES:
            yield from tracer.moved(node, value, terms)
        elif name in VIEWS:
            yield content[0], terms
        elif alike := [each for each in content if shape(each) == shape(value)]:
            # Such as a bias, a scale or a norm.
            yield alike[0], terms

    def _table_rows(self, tracer: Tracer, rotation: Rotation, terms: Terms) -> np.ndarray:
        rows = np.full(len(terms.entry), UNKNOWN)
        # Otherwise each head has rows of its own.
        if set(rotation.pattern.rows) <= {"batch", "tokens"}:
            for table, form in zip(rotation.tables, rotation.pattern.forms, strict=True):
                if table in tracer.tables:
                    own = terms.table == tracer.tables.index(table)
                    rows[own] = (
                        form.columns_last(terms.entry[own], table.shape(self.evaluation)) // form.width
                    )
        return rows

    def _own(self, node: ir.Node, numbers: np.ndarray) -> np.ndarray:
        """Numbers that no other node has."""
        return numbers * len(self._flow.order) + self._flow.order[node]

    def _content(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in value_inputs(node) if value in self._flow.content]


def _projects(node: ir.Node) -> bool:
    return bool(PRODUCTS.search(node.op_type) or FUSED_ATTENTION.search(node.op_type))
