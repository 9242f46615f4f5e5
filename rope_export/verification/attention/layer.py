"""Judges one layer of a file against each reference that it may stand for, and keeps the best result."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from rope_export.core.errors import NotRunError
from rope_export.core.layer_probes import SmallWeight
from rope_export.core.rope import Rope
from rope_export.detect.attention.boundaries import Boundary, Route
from rope_export.detect.attention.scores import erasing_quantizer, soft_cap
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.operator_groups import GROUP_QUERY_ATTENTION
from rope_export.runtimes.weightless.evaluator import Evaluation, UnknownError
from rope_export.verdict import codes
from rope_export.verdict.findings import node_name
from rope_export.verification.attention.binder import LayerBinder
from rope_export.verification.attention.comparison import Comparison
from rope_export.verification.attention.proof import LayerProof
from rope_export.verification.attention.references import LayerReference
from rope_export.verification.attention.results import LayerResult
from rope_export.verification.attention.setup import Setup
from rope_export.verification.differences import Difference
from rope_export.verification.scenarios.layers import Need, Planner

# GroupQueryAttention takes a mask at this input.
ATTENTION_BIAS_INPUT = 10


class LayerJudge:
    """Runs a layer in the scenarios that it needs, and adds the faults that no run can show."""

    def __init__(self, setup: Setup, binder: LayerBinder) -> None:
        self._setup = setup
        self._binder = binder
        self._cuts = binder.cuts
        self._probes = binder.probes

    def prove(self, references: Sequence[LayerReference]) -> LayerResult:
        """Return the result for the first reference that the layer agrees with, or else for the nearest.

        Raises:
            RunError: The file's layer fails to run.
            NotRunError: It cannot be set beside any of the references.
        """
        results = []
        errors = []
        for reference in references:
            try:
                result = self._prove_against(reference)
            except NotRunError as error:
                errors.append(error)
                continue
            if result.is_clean:
                return result
            results.append(result)
        if not results:
            raise errors[0]
        return min(results, key=_distance)

    def _prove_against(self, reference: LayerReference) -> LayerResult:
        shape = reference.shape
        if any(node.op_type == "TopK" for cut in self._cuts for node in cut.nodes):
            raise NotRunError("it chooses its keys by their content")
        if reference.is_model and not all(cut.has_output_projection for cut in self._cuts):
            raise NotRunError("something other than an output projection reads its result")

        planner = self._planner(reference)
        candidate = self._binder.best_candidate(reference, planner.usual()[0])
        comparison = candidate.comparison
        foldable = [weight for weight in shape.weights if not weight.is_known]
        if candidate.mismatch and foldable:
            name = _short_name(foldable[0])
            raise NotRunError(f"the model's {name} was not found among the file's constants")

        result = self._run_scenarios(comparison, planner)

        has_biases = any(projection.has_bias for projection in shape.projections)
        for binding in comparison.file.bound.values():
            result.stand_ins.update(binding.weights)
            if has_biases:
                result.stand_ins.update(binding.biases)

        result.differences = _with_missing_weights(result.differences, comparison)
        result.differences += candidate.differences
        result.differences += self._erasing_quantizers(shape.scale)
        if not has_biases and self._adds_bias(comparison):
            # The probes stand in for the projections with their biases, so no run would show one too many.
            text = "the file adds a bias to q, k or v, and the model's projections have none"
            result.differences.append(Difference(codes.ATTENTION_SCORES, text, excusable=True))
        return result

    def _planner(self, reference: LayerReference) -> Planner:
        setup = self._setup
        shape = reference.shape
        return Planner(
            setup.feeder.signature,
            setup.count,
            shape.heads,
            shape.head_dim,
            threshold=reference.rope.schedule.threshold if reference.rope else None,
            fixed_grid=setup.fixed_grid,
            window=min(shape.boundaries, default=None),
        )

    def _run_scenarios(self, comparison: Comparison, planner: Planner) -> LayerResult:
        """Run the usual scenarios, and those around the boundaries of the file and of the model."""
        setup = self._setup
        reference = comparison.reference
        planner = replace(planner, has_few_queries=comparison.file.takes_few_queries)

        model_boundaries = set(map(Boundary.of_sequence, reference.shape.boundaries))
        boundaries = self._file_boundaries() | model_boundaries
        lengths = {length for boundary in boundaries for _, length in boundary.lengths}
        comparison.boundaries = sorted(length for length in lengths if 1 < length < setup.count)

        file_cap = soft_cap(self._cuts[0], self._probes[self._cuts[0]])
        needs = self._needs(planner, boundaries, model_boundaries)
        result = LayerProof(comparison, planner, file_cap).run(needs, self._table_routes(reference.rope))
        result.boundaries = list(comparison.boundaries)
        return result

    def _file_boundaries(self) -> set[Boundary]:
        finder = self._setup.boundary_finder
        boundaries = set()
        for cut in self._cuts:
            for boundary in finder.boundaries(cut, self._setup.swept_tables):
                boundaries.add(replace(boundary, slot=None))
        return boundaries

    def _needs(
        self, planner: Planner, boundaries: set[Boundary], model_boundaries: set[Boundary]
    ) -> list[Need]:
        """Return what must be run around each boundary, the shortest first."""
        has_branches = len(self._cuts) > 1
        is_one_kernel = not has_branches and all(
            operator(attention.node) == GROUP_QUERY_ATTENTION
            and not input_at(attention.node, ATTENTION_BIAS_INPUT)
            for attention in self._cuts[0].attentions
        )
        needs = []
        for boundary in boundaries:
            # The model's boundaries need a prompt too, unless one kernel masks prompts and steps alike.
            needs_prompt = has_branches or (boundary in model_boundaries and not is_one_kernel)
            needs += planner.around(boundary, needs_prompt)
        return sorted(needs, key=lambda need: (need.scenarios[0].length, need.scenarios[0].label))

    def _table_routes(self, rope: Rope | None) -> set[Route]:
        """Return the routes by which to reach every row of the tables that the sweep has not judged."""
        setup = self._setup
        routes: set[Route] = set()
        for cut in self._cuts:
            routes.update(setup.boundary_finder.table_routes(cut, setup.swept_tables, setup.swept_nodes))
        is_swept = any(node in setup.swept_nodes for cut in self._cuts for node in cut.nodes)
        if rope and not routes and not is_swept:
            # Nothing is known of how this layer gets its angles.
            return {Route.POSITIONS if setup.feeder.signature.takes_positions else Route.PAST}
        return routes

    def _adds_bias(self, comparison: Comparison) -> bool:
        """Tell whether the file adds a bias other than zeros to a projection."""
        for cut in self._cuts:
            biases = [bias for source in cut.sources for bias in source.biases]
            biases += [cut.constants[slot] for slot in comparison.file.bound[cut].biases]
            # A bias whose data is absent shows nothing, like any other weight.
            if any(_is_known_nonzero(bias, self._probes[cut]) for bias in biases):
                return True
        return False

    def _erasing_quantizers(self, scale: float) -> Iterator[Difference]:
        """Yield a difference for each cut with a quantizer that erases attention.

        The probes run without rounding, so no run would show these.
        """
        for cut in self._cuts:
            if quantizer := erasing_quantizer(cut, scale):
                node, step = quantizer
                text = f"{node_name(node)} rounds in steps of {step:.3g}, too coarse to leave any attention"
                yield Difference(codes.ATTENTION_SCORES, text, node=node)


def _with_missing_weights(differences: list[Difference], comparison: Comparison) -> list[Difference]:
    """Return the differences, with one for the model's weights that the file lacks.

    Such a weight is a fault even if its stand-in agrees. It replaces the vague differences that it explains.
    """
    # Zeros are the one weight that an exporter may rightly leave out.
    missing = [
        weight
        for weight in _unbound_weights(comparison)
        if weight.is_known and not weight.name.endswith("bias")
    ]
    if not missing:
        return differences
    names = " and ".join(map(_short_name, missing))
    text = f"the model has {names}, and the file has no such weight there"
    specific = [difference for difference in differences if difference.setting or not difference.excusable]
    return [*specific, Difference(codes.ATTENTION_SCORES, text, excusable=True)]


def _unbound_weights(comparison: Comparison) -> list[SmallWeight]:
    """Return the model's small weights for which some cut has no constant."""
    names_by_cut = [
        {weight.name for weight in binding.weights.values()} for binding in comparison.file.bound.values()
    ]
    return [
        weight
        for weight in comparison.reference.shape.weights
        if any(weight.name not in names for names in names_by_cut)
    ]


def _distance(result: LayerResult) -> tuple[bool, bool, int]:
    """Return a key that sorts the result of the nearest reference first."""
    # A reference with another mask is most likely another layer, such as the decoder's for an encoder.
    has_other_mask = any(difference.is_beside_scores for difference in result.differences)
    return has_other_mask, not result.has_scores, len(result.differences)


def _is_known_nonzero(constant: ir.Value, probe: Evaluation) -> bool:
    try:
        return bool(probe.value(constant).any())
    except UnknownError:
        return False


def _short_name(weight: SmallWeight) -> str:
    return re.split(r"attn\.|attention\.", weight.name)[-1]
