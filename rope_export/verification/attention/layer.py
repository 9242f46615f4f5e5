"""Sets one layer of a file beside each reference that it may stand for, and proves it against the best."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.layer_probes import OTHER, K, Q, SmallWeight
from rope_export.core.rope import Rope
from rope_export.detect.attention.boundaries import Boundary, Route
from rope_export.detect.attention.cuts import Cut
from rope_export.detect.attention.scores import erasing_quantizer, soft_cap
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError
from rope_export.verdict import codes
from rope_export.verdict.findings import node_name
from rope_export.verification.attention.binding import (
    Binding,
    bindings,
    late_biases,
    paired_otherwise,
    possible_weights,
)
from rope_export.verification.attention.comparison import Comparison, Mismatch, Style
from rope_export.verification.attention.equal_layers import uniform_value
from rope_export.verification.attention.file_layer import FileLayer, probe_for
from rope_export.verification.attention.inputs import LayerInputs
from rope_export.verification.attention.proof import LayerProof
from rope_export.verification.attention.references import LayerReference, RotationReference, plain_shapes
from rope_export.verification.attention.results import LayerResult
from rope_export.verification.attention.roundoff import units_of
from rope_export.verification.attention.setup import Setup
from rope_export.verification.differences import Difference
from rope_export.verification.scenarios.layers import Need, Planner

ATTENTION_BIAS = 10
OTHER_PAIRING = "one of the file and the model pairs adjacent channels, and the other the two halves"


@dataclass(frozen=True)
class _Candidate:
    comparison: Comparison
    # In the first scenario.
    mismatch: Mismatch | None
    differences: Sequence[Difference] = ()


class LayerJudge:
    """Its methods raise RunError or NotRunError where the layer cannot be run beside a reference."""

    def __init__(self, setup: Setup, cuts: Sequence[Cut]) -> None:
        self._setup = setup
        self._cuts = cuts
        self._probes = {cut: probe_for(setup.found, cut) for cut in cuts}
        self.slots = {cut: possible_weights(cut, self._probes[cut], setup.rotating) for cut in cuts}

    def prove(self, references: Sequence[LayerReference]) -> LayerResult:
        """Any one of the references will do."""
        results = []
        errors = []
        for reference in references:
            try:
                results.append(self._against(reference))
            except NotRunError as error:
                errors.append(error)
            if results and results[-1].is_clean:
                return results[-1]
        if not results:
            raise errors[0]
        return min(results, key=_distance)

    def rotation_references(self, rope: Rope) -> list[LayerReference]:
        """With a spec, the file itself says how many heads it has, and which norms."""
        cut = self._cuts[0]
        probe = self._probes[cut]
        widths = {
            projection: probe.shape(projection.result)[projection.channel_axis] for projection in cut.sources
        }
        # The scores may be computed transposed, and q is never narrower than k.
        sides = (
            sum(width for projection, width in widths.items() if cut.roles_of(projection) == {side})
            for side in (Q, K)
        )
        q_width = max(sides) or probe.shape(cut.outputs[0])[cut.output_channel_axis]
        weights = list(self._norm_weights(cut, widths.values()))
        shapes = plain_shapes(q_width, (sum(widths.values()) - q_width) // 2, rope.layout.head_dim, weights)
        sizes = (
            probe.type(cut.constants[slot]).size for slot in self.slots[cut] if cut.roles_at(slot) == {OTHER}
        )
        has_sinks = shapes[0].heads in sizes
        is_packed = len(widths) == 1
        return [
            RotationReference(rope, layer_shape, soft_cap(cut, probe), has_sinks)
            for layer_shape in shapes[: 1 + is_packed]
        ]

    def _norm_weights(self, cut: Cut, widths: Collection[int]) -> Iterator[SmallWeight]:
        probe = self._probes[cut]
        biases = late_biases(cut, probe, self.slots[cut])
        for number, slot in enumerate(each for each in self.slots[cut] if each not in biases):
            node, index = slot
            roles = cut.roles_at(slot)
            shape = probe.shape(cut.constants[slot])
            is_vector = sum(length > 1 for length in shape) == 1 or np.prod(shape) in widths
            if roles <= {Q, K} and is_vector and not self._holds_signs(cut.constants[slot], cut):
                is_bias = node.op_type == "Add" or ("Normalization" in node.op_type and index == 2)
                yield SmallWeight(f"{number}.{'bias' if is_bias else 'weight'}", shape, roles)

    def _holds_signs(self, value: ir.Value, cut: Cut) -> bool:
        """Such a vector belongs to a rotation."""
        try:
            return bool((np.abs(self._probes[cut].value(value)) == 1).all())
        except RunError:  # It is absent, so it is a weight.
            return False

    def _against(self, reference: LayerReference) -> LayerResult:
        setup = self._setup
        shape = reference.shape
        rope = reference.rope
        if any(node.op_type == "TopK" for cut in self._cuts for node in cut.nodes):
            raise NotRunError("it chooses its keys by their content")
        if reference.is_model and not all(cut.has_output_projection for cut in self._cuts):
            raise NotRunError("its result does not go to an output projection alone")
        planner = Planner(
            setup.feeder.signature,
            setup.count,
            shape.heads,
            shape.head_dim,
            rope.schedule.threshold if rope else None,
            setup.fixed_grid,
            window=min(shape.boundaries, default=None),
        )
        candidate = self._best(reference, planner)
        comparison = candidate.comparison
        if candidate.mismatch and (folded := [weight for weight in shape.weights if not weight.is_known]):
            raise NotRunError(f"the model's {_short(folded[0])} was not found among the file's constants")

        planner = replace(planner, has_few_queries=comparison.file.takes_few_queries)
        finder = setup.boundary_finder
        own = {
            replace(boundary, slot=None)
            for cut in self._cuts
            for boundary in finder.boundaries(cut, setup.swept_tables)
        }
        models = set(map(Boundary.of_sequence, shape.boundaries))
        lengths = {length for boundary in own | models for _, length in boundary.lengths}
        comparison.marks = sorted(length for length in lengths if 1 < length < setup.count)
        cap = soft_cap(self._cuts[0], self._probes[self._cuts[0]])
        result = LayerProof(comparison, planner, cap).run(
            self._needs(planner, own, models), self._table_routes(rope)
        )

        result.boundaries = list(comparison.marks)
        has_biases = any(projection.has_bias for projection in shape.projections)
        for binding in comparison.file.bound.values():
            result.stand_ins.update(binding.weights, binding.biases if has_biases else ())
        result.differences = self._with_missing_weights(result.differences, comparison)
        result.differences += [
            *candidate.differences,
            *self._erasures(shape.scale),
            *self._stray_biases(comparison),
        ]
        return result

    def _needs(self, planner: Planner, own: set[Boundary], models: set[Boundary]) -> list[Need]:
        """The model's boundaries need a prompt too, unless one kernel masks prompts and steps alike."""
        has_branches = len(self._cuts) > 1
        is_one_kernel = not has_branches and all(
            operator(attention.node) == GROUP_QUERY_ATTENTION and not input_at(attention.node, ATTENTION_BIAS)
            for attention in self._cuts[0].attentions
        )
        needs = (
            need
            for boundary in own | models
            for need in planner.around(boundary, has_branches or (boundary in models and not is_one_kernel))
        )
        return sorted(needs, key=lambda need: (need.scenarios[0].length, need.scenarios[0].label))

    def _table_routes(self, rope: Rope | None) -> set[Route]:
        setup = self._setup
        finder = self._setup.boundary_finder
        routes = {
            route
            for cut in self._cuts
            for route in finder.table_routes(cut, setup.swept_tables, setup.swept_nodes)
        }
        is_swept = any(node in setup.swept_nodes for cut in self._cuts for node in cut.nodes)
        if rope and not routes and not is_swept:
            # Nothing is known of how this layer gets its angles.
            return {Route.POSITIONS if setup.feeder.signature.takes_positions else Route.PAST}
        return routes

    def _with_missing_weights(
        self, differences: list[Difference], comparison: Comparison
    ) -> list[Difference]:
        """A weight that the file lacks is a fault even if its stand-in agrees, and explains a vague one."""
        # Zeros are the one weight that an exporter may rightly leave out.
        missing = [
            weight
            for weight in self._unbound(comparison)
            if weight.is_known and not weight.name.endswith("bias")
        ]
        if not missing:
            return differences
        text = f"the model has {' and '.join(map(_short, missing))}, and the file has no such weight there"
        others = [difference for difference in differences if difference.setting or not difference.excusable]
        return [*others, Difference(codes.ATTENTION_SCORES, text, excusable=True)]

    def _best(self, reference: LayerReference, planner: Planner) -> _Candidate:
        """Return the first way to bind the layer that is right in a short scenario, or else the nearest."""
        tried = []
        first = planner.usual()[0]
        for bound, inputs, differences in self._ways(reference):
            comparison = self._comparison(reference, bound, inputs)
            tried.append(_Candidate(comparison, comparison.play(first, Style()), differences))
            if tried[-1].mismatch is None:
                return tried[-1]
        plain = [candidate for candidate in tried if not candidate.differences]
        return next(
            (
                candidate
                for candidate in plain
                if candidate.mismatch and not candidate.mismatch.without_scores
            ),
            plain[0],
        )

    def _ways(
        self, reference: LayerReference
    ) -> Iterator[tuple[dict[Cut, Binding], LayerInputs, list[Difference]]]:
        shape = reference.shape
        rope = reference.rope
        feeder = self._setup.feeder
        inputs = LayerInputs(feeder, rope)
        options = (bindings(cut, shape, self._probes[cut], self.slots[cut]) for cut in self._cuts)
        ways = [dict(zip(self._cuts, each, strict=True)) for each in zip(*options, strict=False)]
        yield from ((bound, inputs, []) for bound in ways)
        if rope and rope.layout.pairing != "half" and feeder.signature.having(Role.COS):
            yield from ((bound, replace(inputs, tiles_tables=True), []) for bound in ways)
        others = (
            {cut: paired_otherwise(each, shape, rope.layout) for cut, each in ways[0].items()} if rope else {}
        )
        if others and all(others.values()):
            difference = Difference(codes.ROPE_PAIRING, OTHER_PAIRING, excusable=True)
            yield {cut: binding for cut, binding in others.items() if binding}, inputs, [difference]

    def _comparison(
        self, reference: LayerReference, bound: dict[Cut, Binding], inputs: LayerInputs
    ) -> Comparison:
        weights = {
            each.name: np.full(each.shape, each.neutral, np.float32) for each in reference.shape.weights
        }
        random = np.random.default_rng(0)
        if reference.is_model:
            for cut, binding in bound.items():
                for slot, weight in binding.weights.items():
                    own = uniform_value(cut.constants[slot], self._probes[cut])
                    values = weight.neutral + random.uniform(-0.5, 0.5, weight.shape) if own is None else own
                    weights[weight.name] = np.full(weight.shape, values, np.float32)
        if not reference.is_model:
            # It may have fitted its scale to another binding.
            reference = replace(reference)  # type: ignore[type-var]
        units = [units_of(cut, self._probes[cut], binding.weights) for cut, binding in bound.items()]
        score_unit, value_unit = map(max, zip(*units, strict=True))
        return Comparison(
            FileLayer(self._setup.found, bound, inputs), reference, weights, score_unit, value_unit
        )

    def _unbound(self, comparison: Comparison) -> list[SmallWeight]:
        names = [
            {weight.name for weight in binding.weights.values()} for binding in comparison.file.bound.values()
        ]
        return [
            weight
            for weight in comparison.reference.shape.weights
            if not all(weight.name in own for own in names)
        ]

    def _stray_biases(self, comparison: Comparison) -> Iterator[Difference]:
        """The probes stand in for the projections with their biases, so no run would show one too many."""
        if any(projection.has_bias for projection in comparison.reference.shape.projections):
            return
        for cut in self._cuts:
            biases = [bias for source in cut.sources for bias in source.biases]
            biases += [cut.constants[slot] for slot in comparison.file.bound[cut].biases]
            # A bias whose data is absent shows nothing, like any other weight.
            if any(_is_known_nonzero(bias, self._probes[cut]) for bias in biases):
                text = "the file adds a bias to q, k or v, and the model's projections have none"
                yield Difference(codes.ATTENTION_SCORES, text, excusable=True)
                return

    def _erasures(self, scale: float) -> Iterator[Difference]:
        """The probes run without rounding, so no run would show these."""
        for node, step in filter(None, (erasing_quantizer(cut, scale) for cut in self._cuts)):
            text = f"{node_name(node)} erases attention, with a step of {step:.3g}"
            yield Difference(codes.ATTENTION_SCORES, text, node=node)


def _distance(result: LayerResult) -> tuple[bool, bool, int]:
    """A reference with another mask is most likely another layer, such as the decoder's for an encoder."""
    has_other_mask = any(difference.is_beside_scores for difference in result.differences)
    return has_other_mask, not result.has_scores, len(result.differences)


def _is_known_nonzero(constant: ir.Value, probe: Evaluation) -> bool:
    try:
        return bool(probe.value(constant).any())
    except UnknownError:
        return False


def _short(weight: SmallWeight) -> str:
    return re.split(r"attn\.|attention\.", weight.name)[-1]
