"""Gathers all the evidence on a whole file: its RoPE, and its outputs or that it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.examples import Examples
from rope_export.core.findings import analysis_finding, finding
from rope_export.core.results import Report, Subject, ToolRun
from rope_export.core.scenarios import Scenario
from rope_export.core.sizes import Size
from rope_export.core.stages import stage
from rope_export.detect.angles import angle_findings
from rope_export.detect.description import describe
from rope_export.detect.sites import Detection, detect_rope
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.reading import OpenModel
from rope_export.runtimes.providers import Provider
from rope_export.sources.variant import Variant
from rope_export.verification import suspects
from rope_export.verification.example_scenario import example_scenario
from rope_export.verification.loop import running
from rope_export.verification.model_scenarios import Limits, Reach, model_scenarios
from rope_export.verification.original import OriginalFile
from rope_export.verification.reference import Reference
from rope_export.verification.rope.evidence import RopeEvidence, compare_rope
from rope_export.verification.rope.reporting import found_ropes, report_cases, rope_findings

if TYPE_CHECKING:
    from rope_export.backbones.eager import Backbone

NOT_COMPARED = (
    "No numbers were compared with a model's. The file was only inspected and run; add --against MODEL."
)
NO_WEIGHTS = "There are no weights to compare with, so the RoPE was compared and the outputs were not."
UNKNOWN_ROPE = (
    "The file is quantized, so its outputs cannot be judged, and the model does not say what its RoPE is."
)
NAME_THE_ROPE = "Compare it with a config.json or a spec file, or compare its float version with this model."
OUTPUT_FAULTS = {each.name for each in (*codes.NEVER_IGNORED, codes.UNTESTED_RANGE)}
BLIND_BUT_READ = "None is needed: the RoPE itself was compared."


@dataclass(frozen=True)
class Against:
    """What a file is held to. Either may be missing."""

    variants: Sequence[Variant] = ()
    backbone: "Backbone | None" = None
    notes: Sequence[str] = ()

    @property
    def last_position(self) -> int | None:
        return min((variant.context - 1 for variant in self.variants if variant.context), default=None)


@dataclass(frozen=True)
class Runnable:
    source: OpenModel
    # The file that `source` describes, and a folder for a copy of it.
    path: Path
    scratch: Path
    provider: Provider
    # True fp16, and the vendors' tools.
    further: Sequence[Provider] = ()


@dataclass
class WholeFile:
    model: ir.Model
    feeder: Feeder
    against: Against
    subject: Subject
    report: Report
    max_position: int | None = None
    sizes: Sequence[Size] = ()
    examples: Examples | None = None
    _found: Detection | None = field(default=None, init=False)
    _failure: RunError | None = field(default=None, init=False)
    _evidence: RopeEvidence | None = field(default=None, init=False)

    def judge(self, runnable: Runnable | None, branches: Sequence[Size] = ()) -> None:
        """With nothing to run, that is its RoPE alone."""
        report, against = self.report, self.against
        report.notes += against.notes
        stage("Comparing the RoPE" if against.variants else "Finding the RoPE")
        self._read()
        if self._evidence:
            report_cases(self._evidence, self.subject, report)
        findings, cases = len(report.findings), len(report.cases)
        if runnable:
            self._run(runnable, branches)
            self._run_further(runnable)
        is_clean = all(
            each.severity != "error" or each.code not in OUTPUT_FAULTS for each in report.findings[findings:]
        )
        outputs_pass = (
            "outputs" in report.checked
            and is_clean
            and all(case.status != "failed" for case in report.cases[cases:])
        )
        if self._evidence:
            self._conclude(self._evidence, outputs_pass, findings)
        elif against.variants or report.signal_to_noise:
            message = (
                f"The file's RoPE could not be read. {self._failure}" if against.variants else UNKNOWN_ROPE
            )
            found = finding(
                codes.ROPE_UNREADABLE, message, remedy=None if against.variants else NAME_THE_ROPE
            )
            report.add_finding(self.subject, replace(found, severity="warning") if outputs_pass else found)

    def _read(self) -> None:
        try:
            self._found = detect_rope(self.model, self.feeder)
            if self.against.variants:
                self._evidence = compare_rope(
                    self._found, self.against.variants, self.max_position, self.sizes
                )
        except RunError as error:
            self._failure = error

    def _run(self, runnable: Runnable, branches: Sequence[Size]) -> None:
        signature, report, limits = self.feeder.signature, self.report, self._limits
        path, provider = runnable.path, runnable.provider
        if backbone := self.against.backbone:
            from rope_export.verification.against_model import ModelComparison

            comparison = ModelComparison(
                backbone, runnable.source, path, runnable.scratch, provider, self.subject
            )
            comparison.run(report, self.sizes, limits, branches, example=self._example)
        if provider.name != "cpu" and (not backbone or report.signal_to_noise):
            self._run_on(runnable, provider)
        elif not backbone:
            reach = Reach(
                self._last_position,
                self.max_position is not None and not limits.rope_is_compared,
                compared=False,
                example=self._example,
            )
            with running(path, self.model, provider, self.feeder, self.subject, report) as runner:
                runner.run(
                    model_scenarios(signature, signature.two_dimensional, self._own_sizes, reach),
                    [Reference()],
                )
        if not backbone:
            report.notes.append(NO_WEIGHTS if self.against.variants else NOT_COMPARED)

    def _run_further(self, runnable: Runnable) -> None:
        """In another arithmetic, once the file is right in this one."""
        report, first = self.report, len(self.report.findings)
        if any(each.code in (codes.MISMATCH.name, codes.RUN_FAILED.name) for each in report.findings):
            reason = "the file failed before"
            report.tools += [
                ToolRun(each.name, each.tool, "not_run", remark=reason)
                for each in runnable.further
                if each.tool
            ]
            return
        for provider in runnable.further:
            self._run_on(runnable, provider)
        report.findings[first:] = (
            replace(each, remedy=suspects.DEVICE) if each.code == codes.MISMATCH.name else each
            for each in report.findings[first:]
        )

    def _run_on(self, runnable: Runnable, provider: Provider) -> None:
        """Short inputs show an arithmetic. Where no model judges the outputs, the CPU's are the reference."""
        subject, source, signature = (
            replace(self.subject, provider=provider.name),
            runnable.source,
            self.feeder.signature,
        )
        if self.against.backbone and not self.report.signal_to_noise:
            from rope_export.verification.against_model import ModelComparison

            comparison = ModelComparison(
                self.against.backbone, source, runnable.path, runnable.scratch, provider, subject
            )
            comparison.run(self.report, self.sizes, self._limits, is_further=True, example=self._example)
            return
        must_reach = (
            provider is runnable.provider
            and self.max_position is not None
            and not self._limits.rope_is_compared
        )
        reach = Reach(self._last_position, must_reach, long_inputs=False, example=self._example)
        scenarios = model_scenarios(signature, signature.two_dimensional, self._own_sizes, reach)
        with running(runnable.path, self.model, provider, self.feeder, subject, self.report) as runner:
            reference = OriginalFile.for_run(source, self.feeder, source, provider)
            reference.prepare([] if runner.is_idle else scenarios, fixes_past=False)
            runner.run(scenarios, [reference])

    @cached_property
    def _example(self) -> Scenario | None:
        signature, backbone = self.feeder.signature, self.against.backbone
        grid = backbone.inputs.grid if backbone else signature.two_dimensional
        return example_scenario(self.examples, signature, grid, backbone is not None)

    @property
    def _limits(self) -> Limits:
        evidence = self._evidence
        is_compared = evidence is not None and evidence.is_complete
        return Limits(self.max_position, is_compared, evidence.last_position if evidence else None)

    @property
    def _last_position(self) -> int | None:
        return self._limits.last_of(self.against.last_position)

    @property
    def _own_sizes(self) -> list[Size]:
        """A grid that only says what a file's constant tables are for is no size to run at."""
        return [size for size in self.sizes if self.feeder.signature.two_dimensional or not size.grid]

    def _conclude(self, evidence: RopeEvidence, outputs_pass: bool, first_of_outputs: int) -> None:
        report = self.report
        if (
            evidence.is_complete
            and not any(evidence.differences())
            and all(use.comparison for use in evidence.uses)
        ):
            report.findings = [
                replace(each, severity="warning", remedy=BLIND_BUT_READ)
                if each.code == codes.BLIND.name
                else each
                for each in report.findings
            ]
        if evidence.is_complete and all(use.comparison for use in evidence.uses):
            remedy = suspects.FROM_ROPE if any(evidence.differences()) else suspects.OUTSIDE_ROPE
            report.findings = [
                replace(each, remedy=remedy) if each.remedy.startswith(suspects.MENDED_BY_BACKBONE) else each
                for each in report.findings
            ]
        # The cause goes before its symptoms.
        report.findings[first_of_outputs:first_of_outputs] = (
            replace(each, subject=self.subject.title) for each in rope_findings(evidence, outputs_pass)
        )

    def tell_angles(self, fp16_device: bool) -> None:
        is_told = any(
            each.code in (codes.FP16_ANGLES.name, codes.ROPE_POSITIONS.name) for each in self.report.findings
        )
        try:
            if self._found is None:
                raise self._failure or RunError("It was not read.")
            for found in () if is_told else angle_findings(self._found, fp16_device):
                self.report.add_finding(self.subject, found)
        except RunError as error:
            self.report.add_finding(
                self.subject, analysis_finding(error, "The search for large angles", fp16_device)
            )

    def tell_ropes(self) -> None:
        if self._evidence:
            self.report.ropes = list(found_ropes(self._evidence))
        elif self._found:
            self.report.ropes = [describe(self._found, site) for site in self._found.sites]
        if self._found and not self.report.ropes:
            self.report.notes.append("No RoPE was found in the file.")
