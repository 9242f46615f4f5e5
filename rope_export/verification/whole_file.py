"""Gathers the evidence on a whole file: its RoPE, its outputs or that it runs, and its runs on devices."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Scenario
from rope_export.core.sizes import Size
from rope_export.detect.description import describe
from rope_export.detect.tables.angles import angle_findings
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.operator_definitions import as_specified
from rope_export.onnx_files.precision import quantized_outputs
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.providers import Provider
from rope_export.system.stages import stage
from rope_export.verdict import codes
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
from rope_export.verification.attention.reporting import attention_observations
from rope_export.verification.attention.settling import settled
from rope_export.verification.file_limits import Reading, read_within_limits
from rope_export.verification.inspection import inspect_signature
from rope_export.verification.outputs.file_reference import OriginalFile
from rope_export.verification.reach import short_range_warnings
from rope_export.verification.remedies import Context
from rope_export.verification.rope.evidence import RopeEvidence, compare_rope
from rope_export.verification.rope.reporting import found_ropes, rope_observations
from rope_export.verification.running.reference import Reference
from rope_export.verification.running.runner import running
from rope_export.verification.scenarios.user_examples import example_scenario
from rope_export.verification.scenarios.whole_models import Limits, Reach, model_scenarios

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


@dataclass(frozen=True)
class Runnable:
    source: OpenModel
    # The file that `source` describes, and a folder for a copy of it.
    path: Path
    scratch: Path
    provider: Provider
    # True fp16, and the vendors' tools.
    further: Sequence[Provider] = ()


class WholeFile:
    """Building one reads the file's RoPE. If `runnable` is None, nothing that needs its weights is done."""

    def __init__(
        self,
        model: ir.Model,
        feeder: Feeder,
        against: Against,
        subject: Subject,
        scope: Scope,
        runnable: Runnable | None,
    ) -> None:
        self._model, self._against, self._subject = model, against, subject
        self._scope, self._runnable = scope, runnable
        stage("Comparing the RoPE" if against.variants else "Finding the RoPE")
        count = against.count(scope.max_position)
        self._reading: Reading = read_within_limits(
            as_specified(model), feeder, count, runnable.source if runnable else None
        )
        # It keeps only those of the file's limits that were shown to hold.
        self.feeder = self._reading.feeder
        self._evidence: RopeEvidence | None = None
        self._attention: AttentionEvidence | None = None
        self._error = self._reading.error
        if self._reading.found and against.variants:
            try:
                read = compare_rope(self._reading.found, against.variants, scope.max_position, scope.sizes)
                stage("Running each attention layer")
                self._attention = prove_attention(read, against.variants)
                self._evidence = settled(read, self._attention)
            except RunError as error:
                self._error = error

    def examine_rope(self) -> Observations:
        """Give the evidence that needs no weights: the RoPE, and the attention layers."""
        observed = inspect_signature(self.feeder.signature, self._subject)
        observed.notes += self._against.notes
        if self._evidence and self._attention:
            observed.extend(rope_observations(self._evidence, self._subject, self._scope.unmended))
            observed.extend(attention_observations(self._attention, self._evidence, self._subject))
        elif self._against.variants:
            found = finding(codes.ROPE_UNREADABLE, f"The file's RoPE could not be read. {self._error}")
            observed.outcomes.append(Unknown(ROPE, "it could not be read", found))
            observed.outcomes.append(Unknown(ATTENTION, "the file could not be read"))
        if self._scope.max_position is None and not self._scope.has_fixed_sizes:
            end = self._evidence.last_position if self._evidence else None
            observed.warnings += short_range_warnings(self.feeder.signature, self._against, end)
        return observed

    def examine_runs(self) -> Observations:
        """Run the file, and compare its outputs if there is a model."""
        assert self._runnable is not None
        provider = self._runnable.provider
        if not self._against.backbone:
            observed = self._run_alone() if provider.name == "cpu" else self._compare_with_cpu(provider, RUNS)
            observed.notes.append(NO_WEIGHTS if self._against.variants else NOT_COMPARED)
            return observed
        if not self._is_quantized:
            return self._comparison.compare()
        from rope_export.verification.quantized.evidence import examine_quantized

        observed = examine_quantized(self._comparison, self._scope.min_snr)
        if provider.name != "cpu":
            observed.extend(self._compare_with_cpu(provider, on_provider(provider.name)))
        return observed

    def examine_on_devices(self, on_the_cpu: Observations) -> Observations:
        """Run the file in each further arithmetic, unless it is wrong already in the first."""
        assert self._runnable is not None
        observed = Observations()
        has_failed = any(isinstance(each, Failed) and _is_fatal(each) for each in on_the_cpu.outcomes)
        for provider in self._runnable.further:
            claim = on_provider(provider.name)
            if has_failed:
                observed.outcomes.append(Unknown(claim, FAILED_BEFORE))
                if provider.tool:
                    observed.tools.append(
                        ToolRun(provider.name, provider.tool, "not_run", remark=FAILED_BEFORE)
                    )
            elif self._against.backbone and not self._is_quantized:
                subject = replace(self._subject, provider=provider.name)
                comparison = replace(
                    self._comparison, provider=provider, subject=subject, context=Context.RIGHT_ON_THE_CPU
                )
                observed.extend(comparison.compare_on_device(claim, self._tries_guard))
            else:
                observed.extend(self._compare_with_cpu(provider, claim))
        return observed

    def examine_angles(self, fp16_device: bool) -> Observations:
        observed = Observations()
        differences = self._evidence.differences() if self._evidence else ()
        is_reported = any(each.code in (codes.FP16_ANGLES, codes.ROPE_POSITIONS) for each in differences)
        try:
            if self._reading.found is None:
                raise self._error or RunError("It was not read.")
            if not is_reported:
                observed.add_findings(ANGLES, angle_findings(self._reading.found, fp16_device))
            observed.outcomes.append(Passed(ANGLES))
        except RunError as error:
            found = analysis_finding(error, "The search for large angles")
            observed.outcomes.append(Unknown(ANGLES, "the search gave up", found))
        return observed

    def describe_ropes(self) -> Observations:
        found = self._reading.found
        if found is None:
            return Observations()
        ropes = (
            list(found_ropes(self._evidence)) if self._evidence else [describe(found, s) for s in found.sites]
        )
        return Observations(ropes=ropes, notes=[] if ropes else ["No RoPE was found in the file."])

    @cached_property
    def _is_quantized(self) -> bool:
        return bool(quantized_outputs(self._model))

    @cached_property
    def _comparison(self) -> "ModelComparison":
        from rope_export.verification.outputs.evidence import ModelComparison

        runnable, backbone = self._runnable, self._against.backbone
        assert runnable is not None and backbone is not None
        return ModelComparison(
            backbone,
            runnable.source,
            runnable.path,
            runnable.scratch,
            runnable.provider,
            self._subject,
            self.feeder.signature,
            self._limits,
            self._scope.sizes,
            self._scope.branches,
            self._example,
            self._context,
        )

    @property
    def _context(self) -> Context:
        evidence = self._evidence
        if evidence and evidence.part:
            return Context.PART_OF_THE_MODEL
        if evidence is None or not evidence.is_complete or not all(use.comparison for use in evidence.uses):
            return Context.NOTHING
        if any(evidence.differences()):
            return Context.ROPE_DIFFERS
        assert self._attention is not None
        if any(each.differences for each in self._attention.results):
            return Context.ATTENTION_DIFFERS
        is_right = self._attention.has_model and all(each.is_clean for each in self._attention.results)
        return Context.ATTENTION_IS_RIGHT if is_right else Context.ROPE_IS_RIGHT

    def _run_alone(self) -> Observations:
        assert self._runnable is not None
        reach = Reach(self._last_position, self._must_reach_last, compared=False, example=self._example)
        with running(
            self._runnable.path, self._model, self._runnable.provider, self.feeder, self._subject
        ) as runner:
            runner.run(self._scenarios(reach), [Reference()])
        return runner.observed(RUNS)

    def _compare_with_cpu(self, provider: Provider, claim: Claim) -> Observations:
        """Where no model judges the outputs, those on the CPU are the reference for another provider."""
        assert self._runnable is not None
        source, subject = self._runnable.source, replace(self._subject, provider=provider.name)
        must_reach = provider is self._runnable.provider and self._must_reach_last
        reach = Reach(
            self._last_position,
            must_reach,
            long_inputs=False,
            tries_guard=self._tries_guard,
            example=self._example,
        )
        scenarios = self._scenarios(reach)
        with running(self._runnable.path, self._model, provider, self.feeder, subject) as runner:
            reference = OriginalFile.for_run(source, self.feeder, source, provider)
            reference.prepare([] if runner.is_idle else scenarios, fixes_past=False)
            runner.run(scenarios, [reference])
        return runner.observed(claim)

    def _scenarios(self, reach: Reach) -> list[Scenario]:
        signature = self.feeder.signature
        # A grid that only says what a file's constant tables are for is no size to run at.
        sizes = [size for size in self._scope.sizes if signature.two_dimensional or not size.grid]
        return model_scenarios(signature, signature.two_dimensional, sizes, reach)

    @cached_property
    def _example(self) -> Scenario | None:
        signature, backbone = self.feeder.signature, self._against.backbone
        grid = backbone.inputs.grid if backbone else signature.two_dimensional
        return example_scenario(self._scope.examples, signature, grid, backbone is not None)

    @property
    def _limits(self) -> Limits:
        evidence = self._evidence
        is_compared = evidence is not None and evidence.is_complete
        last = evidence.last_position if evidence else None
        boundaries = self._attention.unproven_boundaries if self._attention else []
        return Limits(self._scope.max_position, is_compared, last, boundaries)

    @property
    def _last_position(self) -> int | None:
        context = self._against.context
        return self._limits.last_of(context and context - 1)

    @property
    def _tries_guard(self) -> bool:
        """A file that stops inside the range must stop on every device."""
        last, count = self.feeder.signature.last_position, self._against.count(self._scope.max_position)
        return self._scope.is_own or (last is not None and last + 1 < (count or 0))

    @property
    def _must_reach_last(self) -> bool:
        return self._scope.max_position is not None and not self._limits.rope_is_compared


def _is_fatal(outcome: Failed) -> bool:
    return outcome.finding.code in (codes.MISMATCH.name, codes.RUN_FAILED.name)
