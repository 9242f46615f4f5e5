"""The steps of `fix`: mend the RoPE, rewrite for the target, and prove the draft."""

import math
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from rope_export.api.options import FixOptions
from rope_export.api.requests import Gate, require_runnable
from rope_export.core import codes
from rope_export.core.codes import Code
from rope_export.core.errors import RunError
from rope_export.core.examples import Examples
from rope_export.core.findings import finding
from rope_export.core.results import Report, Subject
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Switched
from rope_export.detect.quantizers import has_quantized_frequencies
from rope_export.detect.sites import detect_rope
from rope_export.graphs.plan import default_max_position
from rope_export.onnx_files.feeding import Feeder
from rope_export.onnx_files.metadata import recorded_last_position
from rope_export.onnx_files.reading import OLDEST_OPSET, OpenModel
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.mending import MendRope
from rope_export.rewrite.pipeline import normalise, rewrite_for
from rope_export.rewrite.quantization import DequantizeRope, quantize_moved_values
from rope_export.rewrite.replacing import Tracer, tracer_elsewhere
from rope_export.verification.example_scenario import example_scenario
from rope_export.verification.inspection import (
    apply_rules,
    file_subject,
    require_reach,
    show_signature,
)
from rope_export.verification.loop import running
from rope_export.verification.model_scenarios import Reach, model_scenarios
from rope_export.verification.original import OriginalFile, sin_cos_count, whole_session
from rope_export.verification.rope.evidence import compare_rope
from rope_export.verification.rope.own import own_longrope
from rope_export.verification.rope.repairs import lookups_for, repairs_for, weights_may_explain
from rope_export.verification.whole_file import Against, Runnable, WholeFile

FROZEN_THRESHOLD = (
    "The file's frequencies are fixed. If its model uses dynamic or longrope scaling, the threshold was "
    "frozen at export, which the file alone cannot show. --against finds and mends that."
)
EXCUSABLE = (codes.ROPE_PAIRING, codes.ROPE_AMPLITUDE)
WEIGHTS_UNSEEN = (
    "The file's weights may have been reordered or scaled to suit, and a config cannot show that. Name the "
    "model's folder with its weights; or pass --same-weights to mend it, or --ignore {code} to keep it."
)
FREQUENCIES_LOST = "The file's frequencies were quantized, and the file alone cannot give them back."
NAME_THE_MODEL = "Add --against with the model's config.json."
MAX_ROUNDS = 6
CANNOT_LOAD = "A file that does not load cannot be repaired. Export the model with `rope-export backbone`."


@dataclass
class RepairJob:
    options: FixOptions
    gate: Gate
    original: OpenModel
    feeder: Feeder
    against: Against
    fixed: Step | None
    work: Path
    examples: Examples | None
    # The differences that weights can make up for, as far as the file has them.
    _excusable: set[Code] = field(default_factory=set, init=False)
    # Those of them that nothing at hand can settle, and that therefore stay.
    _undecided: set[Code] = field(default_factory=set, init=False)

    @cached_property
    def _subject(self) -> Subject:
        return file_subject(
            os.fspath(self.options.file), self.original.model, self.gate.provider.name, self.gate.target
        )

    @property
    def _last_looked_up(self) -> int | None:
        """Lookups reach the end of the model's context, where that lies past their usual one."""
        lasts = (default_max_position(each.rope) for each in self.against.variants)
        return max(lasts, default=None) if self.gate.max_position is None else self.gate.max_position

    def best_attempt(self) -> tuple[Report, Draft | None]:
        """Only outputs tell whether a file's own pairing or amplitude suits its weights, so each way is
        tried.
        """
        try:
            # The rewrites rely on a graph that the runtime accepts.
            whole_session(self.original)
        except RunError as error:
            report = Report()
            report.add_finding(
                self._subject,
                finding(codes.RUN_FAILED, f"The file does not load: {error}", remedy=CANNOT_LOAD),
            )
            return report, None
        ignored = {code for code in EXCUSABLE if code.name in self.gate.ignored}
        best = self._attempt(ignored)
        doubtful = [code for code in EXCUSABLE if code in self._excusable - ignored]
        undecided = {code.name for code in self._undecided}
        best[0].findings = [
            replace(each, remedy=WEIGHTS_UNSEEN.format(code=each.code)) if each.code in undecided else each
            for each in best[0].findings
        ]
        for count in range(1, len(doubtful) + 1) if self.against.backbone else ():
            for kept in combinations(doubtful, count):
                if best[0].passed and not best[0].signal_to_noise:
                    return best
                other = self._attempt({*ignored, *kept})
                if other[0].passed or _least_ratio(other[0]) > _least_ratio(best[0]):
                    best = other
        return best

    def _attempt(self, kept: set[Code]) -> tuple[Report, Draft]:
        gate, subject, path = self.gate, self._subject, Path(self.options.file)
        report = gate.new_report()
        source, original = replace(self.original, model=self.original.model.clone()), self.original
        workspace = Workspace(source, self.feeder, subject, report)
        with ExitStack() as stack:
            tracer = tracer_elsewhere(stack)
            normalise(workspace)
            is_dequantized = self._dequantize(workspace)
            if is_mended := self._mend(workspace, kept, tracer) or is_dequantized:
                # From here on, it is the mended file that must not change.
                original = replace(source, model=source.model.clone())
                quantize_moved_values(original.model)
            changes, original_feeder = len(report.changed), workspace.feeder
            thresholds = self._look_up_longrope(workspace, tracer)
            rewrite_for(workspace, gate.target, self.fixed, self._last_looked_up, tracer)
        feeder = _with_recorded_range(workspace.feeder, source)
        require_runnable(feeder.signature, gate.provider)
        output = Path(tempfile.mkdtemp(dir=self.work), Path(self.options.output).name)
        if report.changed or source.folder != self.work:
            draft = write_draft(source, output, external=source.folder != self.work)
        else:
            draft = Draft(shutil.copyfile(path, output))
        apply_rules(draft.path, source.model, gate.target, subject, report)
        show_signature(feeder.signature, subject, report)
        backbone, has_model = self.against.backbone, bool(self.against.backbone or self.against.variants)
        grid = backbone.inputs.grid if backbone else feeder.signature.two_dimensional
        further = gate.further_providers(source.model)
        if not is_mended or is_dequantized or len(report.changed) > changes:
            last = self.against.last_position if gate.max_position is None else gate.max_position
            reach = Reach(
                last,
                gate.max_position is not None and not has_model,
                thresholds,
                long_inputs=False,
                must_reach_thresholds=False,
                example=example_scenario(self.examples, feeder.signature, grid, bool(backbone)),
            )
            scenarios = model_scenarios(feeder.signature, grid, [], reach)
            fixes_past = feeder.signature.fixed("past") != self.feeder.signature.fixed("past")
            step = float(workspace.quantization.symmetric(1).scale) if workspace.quantization else 0.0
            # With a model, it is that which the further runs are held to.
            for provider in (gate.provider, *(() if backbone else further)):
                reference = OriginalFile.for_run(
                    original, original_feeder, source, provider, bool(backbone), step
                )
                reference.prepare(scenarios, fixes_past)
                where = replace(subject, provider=provider.name)
                with running(draft.path, source.model, provider, feeder, where, report) as runner:
                    runner.run(scenarios, [reference])
                del reference
        sizes = [self.fixed.size] if self.fixed and grid else []
        file = WholeFile(
            source.model, feeder, self.against, subject, report, gate.max_position, sizes, self.examples
        )
        runs = backbone or ("runs" not in report.checked and has_model)
        file.judge(Runnable(source, draft.path, self.work, gate.provider, further) if runs else None)
        file.tell_angles(gate.fp16_device)
        if self.against.variants:
            file.tell_ropes()
        elif (
            not backbone
            and any(rope.frequencies and not rope.threshold for rope in report.ropes)
            and not grid
        ):
            report.notes.append(FROZEN_THRESHOLD)
        require_reach(gate.max_position, subject, report.ignore(gate.ignored))
        if not report.changed:
            report.notes.append("There was nothing to change.")
        return report.ignore(gate.ignored), draft

    def _dequantize(self, workspace: Workspace, always: bool = False) -> bool:
        model = workspace.source.model
        with suppress(RunError):  # the rewrites that follow say so
            DequantizeRope(workspace, always)(model)
            if workspace.quantized_angles and not self.against.variants:
                sites = detect_rope(model, workspace.feeder).sites
                if any(has_quantized_frequencies(site.tables) for site in sites):
                    lost = finding(codes.ROPE_FREQUENCIES, FREQUENCIES_LOST, remedy=NAME_THE_MODEL)
                    workspace.report.add_finding(self._subject, lost)
        return workspace.quantization is not None

    def _look_up_longrope(self, workspace: Workspace, tracer: Tracer) -> list[int]:
        """Returns its thresholds."""
        model, gate = workspace.source.model, self.gate
        has_angles = sin_cos_count(model) and model.opset_imports[""] >= OLDEST_OPSET
        with suppress(RunError):
            if has_angles and (gate.target.wants_lookups or workspace.quantized_angles):
                found = detect_rope(model, workspace.feeder)
                variants = self.against.variants or own_longrope(found)
                if any(isinstance(each.rope.schedule, Switched) for each in variants):
                    repairs = list(
                        lookups_for(compare_rope(found, variants, gate.max_position), gate.max_position)
                    )
                    MendRope(workspace, repairs, gate.target, gate.max_position, tracer)(model)
                    return [each.rope.schedule.threshold or 0 for each in repairs if each.rope]
        return []

    def _mend(self, workspace: Workspace, kept: set[Code], tracer: Tracer) -> bool:
        """In rounds, since one fault may hide another."""
        model, is_mended, told = workspace.source.model, False, set[tuple[str, str]]()
        for _ in range(MAX_ROUNDS) if self.against.variants else ():
            try:
                found = detect_rope(model, workspace.feeder)
                evidence = compare_rope(found, self.against.variants, self.gate.max_position)
                self._excusable |= {each.code for each in evidence.differences() if each.excusable}
                if not (self.against.backbone or self.options.same_weights):
                    self._undecided |= weights_may_explain(evidence)
                repairs = [
                    each
                    for each in repairs_for(evidence, self.gate.max_position, kept | self._undecided)
                    if (each.where, each.fault) not in told
                ]
                if repairs and model.opset_imports[""] < OLDEST_OPSET:
                    workspace.raise_opset(OLDEST_OPSET)
                    continue
                # What is put into a quantized file must be quantized too.
                if repairs and workspace.quantization is None and self._dequantize(workspace, always=True):
                    continue
                told |= {(each.where, each.fault) for each in repairs}
                if (
                    not repairs
                    or not MendRope(workspace, repairs, self.gate.target, self.gate.max_position, tracer)(
                        model
                    ).modified
                ):
                    break
            except RunError:  # the comparison of the result says so
                break
            is_mended, workspace.feeder = True, _with_recorded_range(workspace.feeder, workspace.source)
        return is_mended


def _with_recorded_range(feeder: Feeder, source: OpenModel) -> Feeder:
    return replace(
        feeder, signature=replace(feeder.signature, last_position=recorded_last_position(source.model))
    )


def _least_ratio(report: Report) -> float:
    return min(report.signal_to_noise.values(), default=-math.inf)
