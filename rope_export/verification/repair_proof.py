"""Holds the result of `fix` to the file that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rope_export.core.scenarios import Scenario
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.reading import OpenModel
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import RUNS, UNCHANGED, Passed
from rope_export.verdict.results import Subject
from rope_export.verification.against import Against
from rope_export.verification.outputs.file_reference import OriginalFile, WhereOriginalRuns
from rope_export.verification.running.reference import Reference
from rope_export.verification.running.runner import Runner, running
from rope_export.verification.scenarios.user_examples import example_scenario
from rope_export.verification.scenarios.whole_models import Reach, model_scenarios
from rope_export.verification.whole_file import Runnable, Scope

# The lengths at which an axis of unknown role is tried. Every other run keeps it at 1.
OTHER_LENGTHS = (2, 7, 16)


@dataclass(frozen=True)
class Baseline:
    """The file whose outputs a repair must keep: the original, or that with its RoPE mended."""

    source: OpenModel
    feeder: Feeder
    # The lengths at which its frequencies change, where lookups have replaced them.
    thresholds: Sequence[int]
    # The step in which the result's tables were quantized anew, or 0.
    table_step: float


@dataclass(frozen=True)
class RepairProof:
    result: Runnable
    feeder: Feeder
    against: Against
    subject: Subject
    scope: Scope

    def compare_with(self, baseline: Baseline, original: Signature) -> Observations:
        provider, backbone = self.result.provider, self.against.backbone
        max_position, context = self.scope.max_position, self.against.context
        reach = Reach(
            (context and context - 1) if max_position is None else max_position,
            must_reach_last=max_position is not None and not (backbone or self.against.variants),
            thresholds=baseline.thresholds,
            long_inputs=False,
            must_reach_thresholds=False,
            tries_guard=provider.name != "cpu",
            example=example_scenario(
                self.scope.examples, self.feeder.signature, self._is_grid, bool(backbone)
            ),
        )
        scenarios = model_scenarios(self.feeder.signature, self._is_grid, [], reach)
        reference = OriginalFile.for_run(
            baseline.source,
            baseline.feeder,
            self.result.source,
            provider,
            bool(backbone),
            baseline.table_step,
        )
        reference.prepare(scenarios, fixes_past=self.feeder.signature.fixed("past") != original.fixed("past"))
        return self._run(scenarios, reference).observed(RUNS, [UNCHANGED])

    def runs_where_original_does(self, original: OpenModel) -> Observations:
        """Vary the axes whose role is not known. The other checks try all the rest."""
        signature = self.feeder.signature
        if not signature.has_other_axes:
            return Observations()
        step = model_scenarios(signature, self._is_grid, [], Reach(compared=False))[0].steps[0]
        scenarios = [
            Scenario(f"{step.size}, other axes of {length}", (replace(step, other_axes=length),))
            for length in OTHER_LENGTHS
        ]
        observed = self._run(scenarios, WhereOriginalRuns(original)).observed(RUNS)
        # These cases can show a fault, but do not stand for the others.
        observed.outcomes = [each for each in observed.outcomes if not isinstance(each, Passed)]
        return observed

    @property
    def _is_grid(self) -> bool:
        backbone = self.against.backbone
        return backbone.inputs.grid if backbone else self.feeder.signature.two_dimensional

    def _run(self, scenarios: Sequence[Scenario], reference: Reference) -> Runner:
        result = self.result
        with running(result.path, result.source.model, result.provider, self.feeder, self.subject) as runner:
            runner.run(scenarios, [reference])
        return runner
