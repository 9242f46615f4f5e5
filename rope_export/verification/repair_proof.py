"""Shows that the result of `fix` gives the outputs of the file that it was made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rope_export.core.scenarios import Scenario
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.runtimes.providers import Provider
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import RUNS, UNCHANGED, Passed
from rope_export.verification.file_range import OutputRange
from rope_export.verification.outputs.file_reference import OriginalFile, WhereOriginalRuns
from rope_export.verification.running.reference import Reference
from rope_export.verification.running.runner import Runner, running
from rope_export.verification.scenarios.whole_models import Reach, model_scenarios
from rope_export.verification.whole_file import WholeFile

# The lengths at which an axis of unknown role is tried. Every other run keeps it at 1.
OTHER_LENGTHS = (2, 7, 16)


@dataclass(frozen=True)
class Baseline:
    """The file whose outputs a repair must keep: the original, or that with its RoPE mended."""

    file: OnnxFile
    # The lengths at which its frequencies change, where lookups have replaced them.
    thresholds: Sequence[int]
    # The step in which the result's tables were quantized anew, or 0.
    table_step: float


@dataclass(frozen=True)
class RepairProof:
    """Compares the repaired file, which is `result`, with the file that it was made from."""

    result: WholeFile
    provider: Provider

    def compare_with(self, baseline: Baseline, original: Signature) -> Observations:
        """Show that the result computes what the baseline does. `original` is the unrepaired signature."""
        result = self.result
        signature = result.file.signature
        has_model = result.against.backbone is not None
        is_only_comparison = not has_model and not result.against.variants
        reach = Reach(
            OutputRange(result.range, rope_is_compared=True).last_position,
            must_reach_last=result.scope.max_position is not None and is_only_comparison,
            thresholds=baseline.thresholds,
            long_inputs=False,
            must_reach_thresholds=False,
            tries_guard=self.provider.name != "cpu",
            example=result.example,
        )
        scenarios = model_scenarios(signature, result.is_grid, [], reach)

        reference = OriginalFile.for_run(
            baseline.file, result.file, self.provider, has_model, baseline.table_step
        )
        reference.prepare(scenarios, fixes_past=signature.fixed("past") != original.fixed("past"))
        return self._run(scenarios, reference).observed(RUNS, [UNCHANGED])

    def runs_where_original_does(self, original: OnnxFile) -> Observations:
        """Vary the axes whose role is not known. The other checks try all the rest."""
        signature = self.result.file.signature
        if not signature.has_other_axes:
            return Observations()

        usual_scenarios = model_scenarios(signature, self.result.is_grid, [], Reach(compared=False))
        step = usual_scenarios[0].steps[0]
        scenarios = [
            Scenario(f"{step.size}, other axes of {length}", (replace(step, other_axes=length),))
            for length in OTHER_LENGTHS
        ]
        observed = self._run(scenarios, WhereOriginalRuns(original)).observed(RUNS)
        # These cases can show a fault, but do not stand for the others.
        observed.outcomes = [outcome for outcome in observed.outcomes if not isinstance(outcome, Passed)]
        return observed

    def _run(self, scenarios: Sequence[Scenario], reference: Reference) -> Runner:
        with running(self.result.file, self.provider, self.result.subject) as runner:
            runner.run(scenarios, [reference])
        return runner
