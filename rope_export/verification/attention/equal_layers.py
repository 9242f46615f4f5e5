"""Tells which layers have the same nodes and constants, so that one proof serves for them all."""

import hashlib
from collections.abc import Collection, Hashable, Mapping
from functools import cache

import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError
from rope_export.detect.attention.cuts import Cut, Slot
from rope_export.detect.attention.projections import Projection
from rope_export.onnx_files.nodes import subgraphs
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError
from rope_export.runtimes.weightless.operators import form_of


class Likeness:
    """Makes a key for a cut, which is equal for cuts that compute the same.

    Each value gets a number from its node and from the numbers of that node's inputs. The methods raise
    RunError if a shape cannot be inferred.
    """

    def __init__(self, probes: list[Evaluation], far: Evaluation, longest_pasts: Mapping[str, int]) -> None:
        self._probes = probes
        self._far = far
        self._longest_pasts = longest_pasts
        self._numbers: dict[Hashable, int] = {}
        self._form = cache(lambda node: node if subgraphs(node) else form_of(node))
        self.content_of = cache(self._content_of)

    def of(self, cut: Cut, weights: Collection[Slot]) -> Hashable:
        """Return the cut's key.

        The values of `weights` play no part in it, but for those that hold one number throughout.
        """
        numbers: dict[ir.Value, int] = {}
        for place, source in enumerate((*cut.sources, *cut.bystanders)):
            numbers[source.result] = self._number("projection", place, self._projection_key(source))
        pasts = {entry.past: (place, entry.axis, entry.only_new) for place, entry in enumerate(cut.cache)}
        expansions = {projection.result.producer(): projection for projection in cut.expansions}

        def number_of(value: ir.Value | None) -> int | None:
            if value is None:
                return None
            value = cut.resolved(value)
            if value in numbers:
                return numbers[value]
            if value.name in pasts:
                return self._number("past", pasts[value.name], self._probes[0].type(value))
            return self._number(value if value in cut.flow.dependent else self.content_of(value))

        def key_of(node: ir.Node) -> Hashable:
            if expansion := expansions.get(node):
                return number_of(expansion.operand), self._projection_key(expansion)
            if cut.reads_shape_from_outside(node):
                running = (probe for probe in self._probes if probe.runs(node))
                return self._limit(node), *(probe.value(node.outputs[0]).tobytes() for probe in running)

            inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
            input_keys = [
                self._weight_key(value) if value and (node, index) in weights else number_of(value)
                for index, value in enumerate(inputs)
            ]
            return self._form(node), *input_keys

        for node in cut.nodes:
            key = key_of(node)
            for index, output in enumerate(node.outputs):
                numbers[output] = self._number(key, index)
        return tuple(map(number_of, cut.outputs)), cut.output_channel_axis, cut.has_output_projection

    def _limit(self, node: ir.Node) -> Hashable:
        """Return a key for how large the tensor can get whose shape the node reads.

        A tensor may stop growing, so small probes do not show that two of them are as long.
        """
        source = node.inputs[0]
        if source is not None and source.is_graph_input():
            return self._longest_pasts.get(str(source.name))
        try:
            return self._far.value(node.outputs[0]).tobytes()
        except UnknownError:  # A limit that is not known equals no other layer's.
            return node
        except (RunError, RequestError):  # The file does not go so far, and has no limit there to differ in.
            return None

    def _number(self, *key: Hashable) -> int:
        """Return a number that only equal keys share."""
        return self._numbers.setdefault(key, len(self._numbers))

    def _projection_key(self, projection: Projection) -> Hashable:
        shape = self._probes[0].type(projection.result).shape
        return shape, projection.channel_axis

    def _weight_key(self, value: ir.Value) -> Hashable:
        return self._probes[0].shape(value), uniform_value(value, self._probes[0])

    def _content_of(self, value: ir.Value) -> Hashable:
        try:
            array = self._probes[0].value(value)
        except UnknownError:  # A constant that is absent equals no other.
            return value
        return array.dtype, array.shape, hashlib.sha1(array.tobytes()).digest()


def uniform_value(value: ir.Value, probe: Evaluation) -> float | None:
    """Return the one number that a weight holds throughout, as the norms of an untrained model do."""
    try:
        array = probe.value(value)
    except UnknownError:  # It is absent, and gets a stand-in like any other.
        return None
    return float(array.flat[0]) if (array == array.flat[0]).all() else None
