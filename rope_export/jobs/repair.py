"""The steps of `fix`: mend the RoPE, rewrite for the target, and prove the draft."""

import os
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Switched
from rope_export.detect.attention.scores import Setting
from rope_export.detect.sites import detect_rope
from rope_export.detect.tables.quantizers import has_quantized_frequencies
from rope_export.graphs.plan import default_max_position
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.feeding import Feeder
from rope_export.onnx_files.metadata import record_writer, recorded_last_position
from rope_export.onnx_files.reading import OLDEST_OPSET, OpenModel
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.request.gate import Gate, require_runnable
from rope_export.request.options import FixOptions
from rope_export.rewrite.attention_settings import MendAttention
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import normalise, rewrite_for
from rope_export.rewrite.quantized.requantizing import DequantizeRope, quantize_moved_values
from rope_export.rewrite.rotations.mending import MendRope
from rope_export.rewrite.rotations.replacing import Tracer, tracer_elsewhere
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import BUILT, RUNS, UNCHANGED, Failed, Passed
from rope_export.verdict.results import Report, Subject
from rope_export.verification.against import Against
from rope_export.verification.attention.evidence import prove_attention
from rope_export.verification.attention.repairs import may_be_folded, setting_repairs
from rope_export.verification.attention.settling import settled
from rope_export.verification.file_limits import read_within_limits
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.outputs.file_reference import sin_cos_count, whole_session
from rope_export.verification.reach import reach_outcomes
from rope_export.verification.repair_proof import Baseline, RepairProof
from rope_export.verification.rope.evidence import RopeEvidence, compare_rope
from rope_export.verification.rope.fitted_longrope import own_longrope
from rope_export.verification.rope.repairs import lookups_for, repairs_for, weights_may_explain
from rope_export.verification.whole_file import Runnable, Scope, WholeFile

FROZEN_THRESHOLD = (
    "The file's frequencies are fixed. If its model uses dynamic or longrope scaling, the threshold was "
    "frozen at export, which the file alone cannot show. --against finds and mends that."
)
EXCUSABLE = (codes.ROPE_PAIRING, codes.ROPE_AMPLITUDE, codes.ATTENTION_SCORES)
FREQUENCIES_LOST = "The file's frequencies were quantized, and the file alone cannot give them back."
NAME_THE_MODEL = "Add --against with the model's config.json."
NOTHING_TO_CHANGE = "There was nothing to change."
NO_REPAIR = "The file's fault is none that can be repaired here."
MAX_ROUNDS = 6
CANNOT_LOAD = "A file that does not load cannot be repaired. Export the model with `rope-export backbone`."


@dataclass(frozen=True)
class _Repaired:
    workspace: Workspace
    # What the result must agree with. None if nothing changed but the RoPE, which the model then judges.
    baseline: Baseline | None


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
        lasts = (default_max_position(each.rope, self.gate.target) for each in self.against.variants)
        return max(lasts, default=None) if self.gate.max_position is None else self.gate.max_position

    def best_attempt(self) -> tuple[Report, Draft | None]:
        """Only outputs tell whether a file's own pairing or amplitude suits its weights, so try each way."""
        try:
            # The rewrites rely on a graph that the runtime accepts.
            whole_session(self.original)
        except RunError as error:
            found = finding(codes.RUN_FAILED, f"The file does not load: {error}", remedy=CANNOT_LOAD)
            observed = Observations(outcomes=[Failed(RUNS, found)])
            return self.gate.judge("fix", observed, self._subject, against=self.against), None
        ignored = {code for code in EXCUSABLE if code.name in self.gate.ignored}
        report, draft = self._prove(self._repair(ignored))
        if report.passed or not self.against.backbone:
            return report, draft
        doubtful = [code for code in EXCUSABLE if code in self._excusable - ignored]
        for count in range(1, len(doubtful) + 1):
            for kept in combinations(doubtful, count):
                other_report, other_draft = self._prove(self._repair({*ignored, *kept}))
                if other_report.passed:
                    return other_report, other_draft
        return report, draft

    def _repair(self, kept: set[Code]) -> _Repaired:
        """Mend a copy of the file, apart from the differences in `kept`, and rewrite it for the target."""
        source = replace(self.original, model=self.original.model.clone())
        workspace, baseline = Workspace(source, self.feeder), self.original
        with ExitStack() as stack:
            tracer = tracer_elsewhere(stack)
            normalise(workspace)
            is_dequantized = self._dequantize(workspace)
            is_mended = self._mend(workspace, kept, tracer) or is_dequantized
            is_mended |= self._mend_attention(workspace, kept)
            if is_mended:
                # From here on, it is the mended file that must not change.
                baseline = replace(source, model=source.model.clone())
                quantize_moved_values(baseline.model)
            changes, baseline_feeder = len(workspace.observed.changed), workspace.feeder
            thresholds = self._look_up_longrope(workspace, tracer)
            rewrite_for(workspace, self.gate.target, self.fixed, self._last_looked_up, tracer)
        workspace.observed.outcomes.append(Passed(BUILT))
        is_only_mended = is_mended and not is_dequantized and len(workspace.observed.changed) == changes
        step = float(workspace.quantization.symmetric(1).scale) if workspace.quantization else 0.0
        return _Repaired(
            workspace, None if is_only_mended else Baseline(baseline, baseline_feeder, thresholds, step)
        )

    def _prove(self, repaired: _Repaired) -> tuple[Report, Draft]:
        """Write the draft, and hold it to the file that it came from and to everything that `check` asks."""
        gate, subject, against = self.gate, self._subject, self.against
        source, observed = repaired.workspace.source, repaired.workspace.observed
        feeder = _with_recorded_range(repaired.workspace.feeder, source)
        require_runnable(feeder.signature, gate.provider)
        record_writer(source.model, "fix")
        path = Path(tempfile.mkdtemp(dir=self.work), Path(self.options.output).name)
        draft = write_draft(source, path, external=source.folder != self.work)

        grid = against.backbone.inputs.grid if against.backbone else feeder.signature.two_dimensional
        scope = Scope(
            gate.max_position,
            [self.fixed.size] if self.fixed and grid else [],
            self.examples,
            self.options.min_snr,
            has_fixed_sizes=self.fixed is not None,
            is_own=True,
            unmended=self._undecided,
        )
        runnable = Runnable(
            source, draft.path, self.work, gate.provider, gate.further_providers(source.model)
        )
        observed.extend(apply_rules(draft.path, source.model, gate.target, subject))
        file = WholeFile(source.model, feeder, against, subject, scope, runnable)
        observed.extend(file.examine_rope())
        proof = RepairProof(runnable, file.feeder, against, subject, scope)
        runs = proof.runs_where_original_does(self.original)
        if repaired.baseline:
            runs.extend(proof.compare_with(repaired.baseline, self.feeder.signature))
        else:
            runs.outcomes.append(Passed(UNCHANGED))
        if against.backbone or not repaired.baseline:
            runs.extend(file.examine_runs())
        observed.extend(runs)
        observed.extend(file.examine_on_devices(runs))
        observed.extend(file.examine_angles(gate.fp16_device))
        if against.variants:
            # The model's numbers stand beside the result's RoPE, in the place of the original's.
            observed.ropes = []
            observed.extend(file.describe_ropes())
        elif (
            not against.backbone
            and not grid
            and any(r.frequencies and not r.threshold for r in observed.ropes)
        ):
            observed.notes.append(FROZEN_THRESHOLD)
        observed.outcomes += reach_outcomes(gate.max_position, observed.outcomes)
        report = gate.judge("fix", observed, subject, runnable.further, against)
        if not observed.changed:
            report.notes.append(NOTHING_TO_CHANGE if report.passed else NO_REPAIR)
        return report, draft

    def _dequantize(self, workspace: Workspace, always: bool = False) -> bool:
        model = workspace.source.model
        # If this gives up, the file stays as it is, and the checks of the result find its quantized angles.
        with suppress(RunError):
            DequantizeRope(workspace, always)(model)
            if workspace.quantized_angles and not self.against.variants:
                sites = detect_rope(model, workspace.feeder).sites
                if any(has_quantized_frequencies(site.tables) for site in sites):
                    lost = finding(codes.ROPE_FREQUENCIES, FREQUENCIES_LOST, remedy=NAME_THE_MODEL)
                    workspace.observed.outcomes.append(Failed(BUILT, lost))
        return workspace.quantization is not None

    def _look_up_longrope(self, workspace: Workspace, tracer: Tracer) -> list[int]:
        """Returns its thresholds."""
        model, gate = workspace.source.model, self.gate
        has_angles = sin_cos_count(model) and model.opset_imports[""] >= OLDEST_OPSET
        # If this gives up, the angles stay, and the checks of the result find them.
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
                evidence = self._read_rope(workspace)
                if evidence is None:
                    break
                if any(not each.is_gap for each in evidence.differences()):
                    # A right layer may only have been misread, and must then stay as it is.
                    evidence = settled(evidence, prove_attention(evidence, self.against.variants))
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
            except RunError:  # The comparison of the result meets the same error, and reports it.
                break
            is_mended, workspace.feeder = True, _with_recorded_range(workspace.feeder, workspace.source)
        return is_mended

    def _mend_attention(self, workspace: Workspace, kept: set[Code]) -> bool:
        """One setting in each round, since the cuts are those of the graph as it was."""
        if self.against.lacks_attention:
            return False
        is_mended, tried = False, set[tuple[str, str]]()
        # If this gives up, the proof of the result meets the same error, and reports it.
        with suppress(RunError):
            for _ in range(MAX_ROUNDS):
                evidence = self._read_rope(workspace)
                if evidence is None:
                    break
                repairs = setting_repairs(prove_attention(evidence, self.against.variants))
                untried = (each for each in repairs if (each.where, each.setting.name) not in tried)
                repair = next((each for each in untried if self._may_set(each.setting, kept, evidence)), None)
                if repair is None:
                    break
                if workspace.source.model.opset_imports[""] < OLDEST_OPSET:
                    workspace.raise_opset(OLDEST_OPSET)
                    continue
                tried.add((repair.where, repair.setting.name))
                is_mended |= MendAttention(workspace, repair, evidence.count)(workspace.source.model).modified
        return is_mended

    def _may_set(self, setting: Setting, kept: set[Code], evidence: RopeEvidence) -> bool:
        """The weights may make up for a scale, and an amplitude that was kept may be its cause."""
        if setting.name != "scale":
            code = codes.ATTENTION_MASK if setting.name == "window" else codes.ATTENTION_SCORES
            return code.name not in self.gate.ignored
        if any(each.code is codes.ROPE_AMPLITUDE for each in evidence.differences()):
            return False
        self._excusable.add(codes.ATTENTION_SCORES)
        if may_be_folded(setting) and not (self.against.backbone or self.options.same_weights):
            self._undecided.add(codes.ATTENTION_SCORES)
        return codes.ATTENTION_SCORES not in kept | self._undecided

    def _read_rope(self, workspace: Workspace) -> RopeEvidence | None:
        """Raises RunError if the comparison gives up."""
        count = self.against.count(self.gate.max_position)
        reading = read_within_limits(workspace.source.model, workspace.feeder, count, None)
        if reading.found is None:
            return None
        workspace.feeder = reading.feeder
        return compare_rope(reading.found, self.against.variants, self.gate.max_position)


def _with_recorded_range(feeder: Feeder, source: OpenModel) -> Feeder:
    return replace(
        feeder, signature=replace(feeder.signature, last_position=recorded_last_position(source.model))
    )
