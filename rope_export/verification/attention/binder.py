"""Chooses how one layer of a file lines up with a reference, by trying each binding in a short scenario."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError
from rope_export.core.layer_probes import OTHER, K, Q, SmallWeight
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Scenario
from rope_export.detect.attention.cuts import Cut
from rope_export.detect.attention.scores import soft_cap
from rope_export.onnx_files.interface.signature import Role
from rope_export.verdict import codes
from rope_export.verification.attention.binding import (
    Binding,
    bindings,
    late_biases,
    possible_weights,
    with_other_pairing,
)
from rope_export.verification.attention.comparison import Comparison, Mismatch, ProbeStyle, neutral_weights
from rope_export.verification.attention.equal_layers import uniform_value
from rope_export.verification.attention.file_layer import FileLayer, probe_for
from rope_export.verification.attention.inputs import LayerInputs
from rope_export.verification.attention.references import LayerReference, RotationReference, plain_shapes
from rope_export.verification.attention.roundoff import units_of
from rope_export.verification.attention.setup import Setup
from rope_export.verification.differences import Difference

NORM_BIAS_INPUT = 2
OTHER_PAIRING = "one of the file and the model pairs adjacent channels, and the other the two halves"


@dataclass(frozen=True)
class Candidate:
    """One way to bind a layer, and how it did in the first scenario."""

    comparison: Comparison
    mismatch: Mismatch | None
    # What this way of binding takes to be different, such as the pairing.
    differences: Sequence[Difference] = ()


class LayerBinder:
    """Binds the cuts of one layer to references. A layer has a cut for each branch that holds its attention.

    Its methods raise RunError or NotRunError where the layer cannot be run beside a reference.
    """

    def __init__(self, setup: Setup, cuts: Sequence[Cut]) -> None:
        self._setup = setup
        self.cuts = cuts
        self.probes = {cut: probe_for(setup.detection, cut) for cut in cuts}
        # The uses of constants that may be small weights.
        self.slots = {cut: possible_weights(cut, self.probes[cut], setup.rotation_nodes) for cut in cuts}

    def best_candidate(self, reference: LayerReference, scenario: Scenario) -> Candidate:
        """Return the first way to bind the layer that is right in the scenario, or else the nearest."""
        wrong = []
        for bound, inputs, differences in self._ways_to_bind(reference):
            comparison = self._comparison(reference, bound, inputs)
            candidate = Candidate(comparison, comparison.play(scenario, ProbeStyle()), differences)
            if candidate.mismatch is None:
                return candidate
            wrong.append(candidate)

        # A candidate that is wrong only in its scores is nearer than one that is wrong without them.
        plain = [candidate for candidate in wrong if not candidate.differences]
        for candidate in plain:
            if candidate.mismatch and not candidate.mismatch.without_scores:
                return candidate
        return plain[0]

    def rotation_references(self, rope: Rope) -> list[LayerReference]:
        """Return the references for a spec, where the file itself says which heads and norms it has."""
        cut = self.cuts[0]
        probe = self.probes[cut]
        widths = {source: probe.shape(source.result)[source.channel_axis] for source in cut.sources}

        def width_of(role: str) -> int:
            return sum(width for source, width in widths.items() if cut.roles_of(source) == {role})

        # The scores may be computed transposed, and q is never narrower than k.
        q_width = max(width_of(Q), width_of(K)) or probe.shape(cut.outputs[0])[cut.output_channel_axis]
        kv_width = (sum(widths.values()) - q_width) // 2
        weights = list(self._norm_weights(cut, widths.values()))
        separate, packed = plain_shapes(q_width, kv_width, rope.layout.head_dim, weights)

        other_constants = (cut.constants[slot] for slot in self.slots[cut] if cut.roles_at(slot) == {OTHER})
        has_sinks = any(probe.type(constant).size == separate.heads for constant in other_constants)
        shapes = [separate, packed] if len(widths) == 1 else [separate]
        return [RotationReference(rope, shape, soft_cap(cut, probe), has_sinks) for shape in shapes]

    def _norm_weights(self, cut: Cut, widths: Collection[int]) -> Iterator[SmallWeight]:
        """Yield the vectors that act on q or k alone, as the weights and biases of their norms."""
        probe = self.probes[cut]
        biases = late_biases(cut, probe, self.slots[cut])
        slots = [slot for slot in self.slots[cut] if slot not in biases]
        for number, slot in enumerate(slots):
            node, index = slot
            roles = cut.roles_at(slot)
            shape = probe.shape(cut.constants[slot])
            is_vector = sum(length > 1 for length in shape) == 1 or np.prod(shape) in widths
            if roles <= {Q, K} and is_vector and not self._holds_signs(cut.constants[slot], cut):
                is_norm_bias = "Normalization" in node.op_type and index == NORM_BIAS_INPUT
                kind = "bias" if node.op_type == "Add" or is_norm_bias else "weight"
                yield SmallWeight(f"{number}.{kind}", shape, roles)

    def _holds_signs(self, value: ir.Value, cut: Cut) -> bool:
        """Tell whether a vector holds only 1 and -1. Such a vector belongs to a rotation."""
        try:
            return bool((np.abs(self.probes[cut].value(value)) == 1).all())
        except RunError:  # It is absent, so it is a weight.
            return False

    def _ways_to_bind(
        self, reference: LayerReference
    ) -> Iterator[tuple[dict[Cut, Binding], LayerInputs, list[Difference]]]:
        """Yield a binding for each cut, the inputs to feed, and the differences that this way assumes."""
        shape = reference.shape
        rope = reference.rope
        feeder = self._setup.feeder
        inputs = LayerInputs(feeder, rope)

        options = [bindings(cut, shape, self.probes[cut], self.slots[cut]) for cut in self.cuts]
        ways = [dict(zip(self.cuts, choice, strict=True)) for choice in zip(*options, strict=False)]
        for bound in ways:
            yield bound, inputs, []
        if not rope:
            return

        if rope.layout.pairing != "half" and feeder.signature.having(Role.COS):
            for bound in ways:
                yield bound, replace(inputs, tiles_tables=True), []

        reordered = {}
        for cut, binding in ways[0].items():
            other_binding = with_other_pairing(binding, shape, rope.layout)
            if other_binding is None:
                return
            reordered[cut] = other_binding
        yield reordered, inputs, [Difference(codes.ROPE_PAIRING, OTHER_PAIRING, excusable=True)]

    def _comparison(
        self, reference: LayerReference, bound: dict[Cut, Binding], inputs: LayerInputs
    ) -> Comparison:
        weights = neutral_weights(reference.shape)
        if reference.is_model:
            weights |= self._stand_ins(bound)
        else:
            # A copy forgets the scale, which the reference may have fitted to another binding.
            reference = replace(reference)  # type: ignore[type-var]

        units = [units_of(cut, self.probes[cut], binding.weights) for cut, binding in bound.items()]
        score_units, value_units = zip(*units, strict=True)
        file_layer = FileLayer(self._setup.detection, bound, inputs)
        return Comparison(file_layer, reference, weights, max(score_units), max(value_units))

    def _stand_ins(self, bound: dict[Cut, Binding]) -> Arrays:
        """Draw random values for the bound weights. A weight that holds one number throughout keeps it."""
        random = np.random.default_rng(0)
        stand_ins = {}
        for cut, binding in bound.items():
            for slot, weight in binding.weights.items():
                values: float | np.ndarray | None = uniform_value(cut.constants[slot], self.probes[cut])
                if values is None:
                    values = weight.neutral + random.uniform(-0.5, 0.5, weight.shape)
                stand_ins[weight.name] = np.full(weight.shape, values, np.float32)
        return stand_ins
