"""Gathers the evidence on a whole file: its RoPE, its outputs or that it runs, and its runs on devices."""

import copy
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Self, TypeVarTuple

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Scenario
from rope_export.core.sizes import Size
from rope_export.detect.description import describe
from rope_export.detect.tables.angles import angle_findings
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.operator_definitions import as_specified
from rope_export.onnx_files.precision import quantized_outputs
from rope_export.runtimes.providers import Devices, Provider
from rope_export.system.stages import stage
from rope_export.verdict import codes, obligations
from rope_export.verdict.codes import Code
from rope_export.verdict.findings import analysis_finding, finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import (
    ANGLES,
    ATTENTION,
    ROPE,
    RUNS,
    Claim,
    Failed,
    Passed,
    Unknown,
    on_provider,
)
from rope_export.verdict.results import Subject, ToolRun
from rope_export.verification.against import Against
from rope_export.verification.attention.evidence import AttentionEvidence, prove_attention
from rope_export.verification.attention.figures import layer_figures
from rope_export.verification.attention.reporting import attention_observations
from rope_export.verification.attention.settling import settled
from rope_export.verification.file_limits import read_within_limits
from rope_export.verification.file_range import OutputRange, context_outcomes, short_range_warnings
from rope_export.verification.inspection import inspect_absence_of_rope, inspect_loading, inspect_signature
from rope_export.verification.outputs.file_reference import OriginalFile
from rope_export.verification.remedies import Context
from rope_export.verification.rope.evidence import RopeEvidence, compare_rope
from rope_export.verification.rope.patch_order import with_patch_order
from rope_export.verification.rope.reporting import found_ropes, rope_observations
from rope_export.verification.running.reference import Reference
from rope_export.verification.running.runner import running
from rope_export.verification.scenarios.user_examples import example_scenario
from rope_export.verification.scenarios.whole_models import Reach, model_scenarios

if TYPE_CHECKING:
    from rope_export.verification.outputs.evidence import ModelComparison

NOT_COMPARED = (
    "No numbers were compared with a model's. The file was only inspected and run; add --against MODEL."
)
NO_WEIGHTS = "There are no weights to compare with, so the outputs were not compared."
FAILED_BEFORE = "the file failed before"


@dataclass(frozen=True)
class Scope:
    """What the arguments say about how a file is to be examined."""

    max_position: int | None = None
    sizes: Sequence[Size] = ()
    examples: Examples | None = None
    min_snr: float | None = None
    # Whether this run fixed the file's sizes itself, so that their limit on the range is no news.
    has_fixed_sizes: bool = False
    # Whether this run wrote the file, and so answers for its guard even where that lies past the range.
    is_own: bool = False
    # Sizes at which the model takes another branch than in its trace.
    branches: Sequence[Size] = ()
    # Differences in the RoPE that `fix` left, since only the model's weights could settle them.
    unmended: Collection[Code] = ()
    # The most tokens that onnxruntime-genai gives the file, if a genai_config.json names it.
    context_length: int | None = None


Arguments = TypeVarTuple("Arguments")


def _once(
    examine: Callable[["WholeFile", *Arguments], Observations],
) -> Callable[["WholeFile", *Arguments], Observations]:
    """Make a method of `WholeFile` do its work once for the same arguments, whichever target asks."""

    @wraps(examine)
    def remembered(whole: "WholeFile", *arguments: *Arguments) -> Observations:
        key = examine, arguments
        if key not in whole.gathered:
            whole.gathered[key] = examine(whole, *arguments)
        # The caller gets a copy, which it may add to.
        observed = Observations()
        observed.extend(whole.gathered[key])
        return observed

    return remembered


class WholeFile:
    """Gathers the evidence on one file, a kind in each method."""

    def __init__(
        self, file: OnnxFile, against: Against, subject: Subject, scope: Scope, devices: Devices | None
    ) -> None:
        """Read the file's RoPE and run its attention layers.

        Args:
            file: The file to examine.
            against: What it is compared with.
            subject: How the report names it.
            scope: How far, and at which sizes, it is examined.
            devices: Where it runs. With None, no weight is ever read.
        """
        self.against = against
        self.subject = subject
        self.scope = scope
        self.devices = devices
        self.range = against.position_range(scope.max_position)
        # The evidence so far, by the method and the arguments that gave it.
        self.gathered: dict[Hashable, Observations] = {}

        stage("Comparing the RoPE" if against.variants else "Finding the RoPE")
        readable = file.with_model(as_specified(file.model))
        self._reading = read_within_limits(readable, self.range, file if devices else None)
        # From here on, the file has only those of its limits that were shown to hold.
        self.file = file.fed_by(self._reading.feeder)

        self._evidence: RopeEvidence | None = None
        self._attention: AttentionEvidence | None = None
        self._error = self._reading.error
        if self._reading.found and against.variants:
            try:
                rope_evidence = compare_rope(
                    self._reading.found, against.variants, scope.max_position, scope.sizes
                )
                stage("Running each attention layer")
                self._attention = prove_attention(rope_evidence, against.variants)
                self._evidence = settled(rope_evidence, self._attention)
                if against.backbone is None:
                    # With weights, the outputs show the order, even that of a model with one of its own.
                    self._evidence = with_patch_order(self._evidence)
            except RunError as error:
                self._error = error

    def on_devices(self, devices: Devices | None) -> Self:
        """Return the same file with another target's further providers. The two share their evidence."""
        other = copy.copy(self)
        other.devices = devices
        return other

    @_once
    def examine_rope(self) -> Observations:
        """Give the evidence that needs no weights: the RoPE, and the attention layers."""
        observed = inspect_signature(self.file.signature, self.subject)
        observed.notes += self.against.notes
        if self._evidence and self._attention:
            observed.extend(rope_observations(self._evidence, self.subject, self.scope.unmended))
            observed.extend(attention_observations(self._attention, self._evidence, self.subject))
            observed.extend(layer_figures(self._attention, self._evidence, self.subject))
        elif self.against.variants:
            gap = finding(codes.ROPE_UNREADABLE, f"The file's RoPE could not be read. {self._error}")
            observed.outcomes.append(Unknown(ROPE, "it could not be read", gap))
            observed.outcomes.append(Unknown(ATTENTION, "the file could not be read"))
        elif not self.against.has_rope:
            observed.extend(inspect_absence_of_rope(self._reading.found, self._error))

        last_in_tables = self._evidence.last_position if self._evidence else None
        if self.scope.context_length:
            observed.outcomes += context_outcomes(
                self.scope.context_length, self.file.signature, last_in_tables
            )
        if self.scope.max_position is None and not self.scope.has_fixed_sizes and self.against.has_rope:
            observed.warnings += short_range_warnings(self.file.signature, self.against, last_in_tables)
        return observed

    @_once
    def examine_runs(self) -> Observations:
        """Run the file, and compare its outputs if there is a model."""
        assert self.devices is not None
        provider = self.devices.provider
        if self.against.lacks_runs:
            return inspect_loading(self.file)
        if not self.against.backbone:
            observed = self._run_alone() if provider.name == "cpu" else self._compare_with_cpu(provider, RUNS)
            observed.notes.append(
                NOT_COMPARED if self.against.lacks_outputs == obligations.NO_MODEL else NO_WEIGHTS
            )
            return observed
        if not self._is_quantized:
            return self._comparison.compare()

        from rope_export.verification.quantized.evidence import examine_quantized

        observed = examine_quantized(self._comparison, self.scope.min_snr)
        if provider.name != "cpu":
            observed.extend(self._compare_with_cpu(provider, on_provider(provider.name)))
        return observed

    def examine_on_devices(self, on_the_cpu: Observations) -> Observations:
        """Run the file on each further provider, unless its first run has shown it to be wrong."""
        assert self.devices is not None
        observed = Observations()
        has_failed = any(
            isinstance(outcome, Failed) and _is_fatal(outcome) for outcome in on_the_cpu.outcomes
        )
        for provider in self.devices.further:
            if has_failed:
                observed.outcomes.append(Unknown(on_provider(provider.name), FAILED_BEFORE))
                if provider.tool:
                    observed.tools.append(
                        ToolRun(provider.name, provider.tool, "not_run", remark=FAILED_BEFORE)
                    )
            else:
                observed.extend(self._run_on_device(provider))
        return observed

    @_once
    def _run_on_device(self, provider: Provider) -> Observations:
        claim = on_provider(provider.name)
        if not self.against.backbone or self._is_quantized:
            return self._compare_with_cpu(provider, claim)
        subject = replace(self.subject, provider=provider.name)
        comparison = replace(
            self._comparison, provider=provider, subject=subject, context=Context.RIGHT_ON_THE_CPU
        )
        return comparison.compare_on_device(claim, self._tries_guard)

    @_once
    def examine_angles(self, fp16_device: bool) -> Observations:
        """Look for angles that are too large for their type, or for a device that computes in fp16.

        The search is left out if the comparison of the RoPE has reported the angles or positions already.
        """
        observed = Observations()
        differences = self._evidence.differences() if self._evidence else ()
        is_reported = any(
            difference.code in (codes.FP16_ANGLES, codes.ROPE_POSITIONS) for difference in differences
        )
        try:
            if self._reading.found is None:
                raise self._error or RunError("It was not read.")
            if not is_reported:
                observed.add_findings(ANGLES, angle_findings(self._reading.found, fp16_device))
            observed.outcomes.append(Passed(ANGLES))
        except RunError as error:
            gap = analysis_finding(error, "The search for large angles")
            observed.outcomes.append(Unknown(ANGLES, "the search gave up", gap))
        return observed

    @_once
    def describe_ropes(self) -> Observations:
        """List the RoPEs that were found in the file, beside the model's if they were compared."""
        detection = self._reading.found
        if detection is None:
            return Observations()
        stage("Describing the RoPE")
        if self._evidence:
            ropes = list(found_ropes(self._evidence))
        else:
            ropes = [describe(detection, site) for site in detection.sites]
        is_missing = self.against.has_rope and not ropes
        return Observations(ropes=ropes, notes=["No RoPE was found in the file."] if is_missing else [])

    @cached_property
    def _is_quantized(self) -> bool:
        return bool(quantized_outputs(self.file.model))

    @cached_property
    def _comparison(self) -> "ModelComparison":
        from rope_export.verification.outputs.evidence import ModelComparison

        assert self.devices is not None and self.against.backbone is not None
        return ModelComparison(
            self.against.backbone,
            self.file,
            self.devices.scratch,
            self.devices.provider,
            self.subject,
            self._output_range,
            self.scope.sizes,
            self.scope.branches,
            self.example,
            self._context,
            picture=self.scope.examples.picture if self.scope.examples else None,
        )

    @property
    def _context(self) -> Context:
        """What the RoPE and the attention layers have shown, which decides the remedy for a mismatch."""
        evidence = self._evidence
        if evidence and evidence.part:
            return Context.PART_OF_THE_MODEL
        if evidence is None or not evidence.is_complete or not all(use.comparison for use in evidence.uses):
            return Context.NOTHING
        if any(evidence.differences()):
            return Context.ROPE_DIFFERS

        assert self._attention is not None
        if any(result.differences for result in self._attention.results):
            return Context.ATTENTION_DIFFERS
        is_right = self._attention.has_model and all(result.is_clean for result in self._attention.results)
        return Context.ATTENTION_IS_RIGHT if is_right else Context.ROPE_IS_RIGHT

    def _run_alone(self) -> Observations:
        """Show that the file runs, and compare its outputs with nothing."""
        assert self.devices is not None
        reach = Reach(
            self._output_range.last_position, self._must_reach_last, compared=False, example=self.example
        )
        with running(self.file, self.devices.provider, self.subject) as runner:
            runner.run(self._scenarios(reach), [Reference()])
        return runner.observed(RUNS)

    def _compare_with_cpu(self, provider: Provider, claim: Claim) -> Observations:
        """Hold a provider to the file's own outputs on the CPU, where no model judges them."""
        assert self.devices is not None
        reach = Reach(
            self._output_range.last_position,
            must_reach_last=provider is self.devices.provider and self._must_reach_last,
            long_inputs=False,
            tries_guard=self._tries_guard,
            example=self.example,
        )
        scenarios = self._scenarios(reach)
        with running(self.file, provider, replace(self.subject, provider=provider.name)) as runner:
            reference = OriginalFile.for_run(self.file, self.file, provider)
            reference.prepare([] if runner.is_idle else scenarios, fixes_past=False)
            runner.run(scenarios, [reference])
        return runner.observed(claim)

    @cached_property
    def example(self) -> Scenario | None:
        """The scenario on the user's own inputs, if there are any."""
        has_model = self.against.backbone is not None
        return example_scenario(self.scope.examples, self.file.signature, self.is_grid, has_model)

    @property
    def is_grid(self) -> bool:
        return self.against.takes_grids(self.file.signature)

    @property
    def _output_range(self) -> OutputRange:
        evidence = self._evidence
        # A RoPE that was read from a few runs does not speak for the model at every size.
        is_vouched_for = not (self.against.backbone and self.against.backbone.has_metas_rope)
        return OutputRange(
            self.range,
            rope_is_compared=evidence is not None and evidence.is_complete and is_vouched_for,
            last_in_tables=evidence.last_position if evidence else None,
            boundaries=self._attention.unproven_boundaries if self._attention else [],
        )

    def _scenarios(self, reach: Reach) -> list[Scenario]:
        signature = self.file.signature
        # A grid that only says what a file's constant tables are for is no size to run at.
        sizes = [size for size in self.scope.sizes if signature.two_dimensional or not size.grid]
        return model_scenarios(signature, signature.two_dimensional, sizes, reach)

    @property
    def _tries_guard(self) -> bool:
        """Whether to try a position past the file's own range, at which it must stop on every device."""
        last = self.file.signature.last_position
        stops_inside_range = last is not None and self.range is not None and last < self.range.last
        return self.scope.is_own or stops_inside_range

    @property
    def _must_reach_last(self) -> bool:
        """Whether a run must reach --max-position, since no comparison of the RoPE has done so."""
        return self.scope.max_position is not None and not self._output_range.rope_is_compared


def _is_fatal(outcome: Failed) -> bool:
    """Tell whether a failure makes runs on further providers pointless."""
    return outcome.finding.code in (codes.MISMATCH.name, codes.RUN_FAILED.name)
