"""Mends the differences between a file and its model, in rounds, since one fault may hide another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.schedules import Switched
from rope_export.detect.attention.scores import Setting
from rope_export.detect.sites import detect_rope
from rope_export.detect.tables.quantizers import has_quantized_frequencies
from rope_export.onnx_files.dataflow import sin_cos_count
from rope_export.onnx_files.reading import OLDEST_OPSET
from rope_export.request.gate import Gate
from rope_export.rewrite.attention_settings import MendAttention
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.rewrite.quantized.requantizing import DequantizeRope
from rope_export.rewrite.rotations.mending import MendRope, Repair
from rope_export.rewrite.rotations.replacing import Tracer
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verdict.findings import finding
from rope_export.verdict.outcomes import BUILT, Failed
from rope_export.verification.against import Against
from rope_export.verification.attention.evidence import prove_attention
from rope_export.verification.attention.repairs import may_be_folded, setting_repairs
from rope_export.verification.attention.settling import settled
from rope_export.verification.file_limits import read_within_limits
from rope_export.verification.rope.evidence import RopeEvidence, compare_rope
from rope_export.verification.rope.fitted_longrope import own_longrope
from rope_export.verification.rope.repairs import lookups_for, repairs_for, weights_may_explain

MAX_ROUNDS = 6
FREQUENCIES_LOST = "The file's frequencies were quantized, and the file alone cannot give them back."
NAME_THE_MODEL = "Add --against with the model's config.json."


@dataclass
class WeightDependent:
    """The codes of the differences that a file's weights could make up for, as far as it has them."""

    found: set[Code] = field(default_factory=set)
    # Those that neither the model's weights nor --same-weights can settle. They stay as they are.
    undecided: set[Code] = field(default_factory=set)


@dataclass
class Mender:
    """Edits the workspace's file. If an analysis gives up, it stops, and the result's checks say so."""

    workspace: Workspace
    against: Against
    gate: Gate
    tracer: Tracer
    # The differences to leave as they are.
    kept: set[Code]
    # Whether the outputs or the user can say that the file's weights are the model's.
    can_judge_weights: bool
    weight_dependent: WeightDependent
    # The comparison of the file as it is now, if one was made since it was last edited.
    _evidence: RopeEvidence | None = field(default=None, init=False)

    def dequantize(self, always: bool = False) -> bool:
        """Take a RoPE that was quantized wrongly back to floats, and return whether it is in floats now."""
        workspace = self.workspace
        with suppress(RunError):
            self._edit(DequantizeRope(workspace, always))
            if workspace.quantized_angles and not self.against.variants:
                sites = detect_rope(self._model, workspace.file.feeder).sites
                if any(has_quantized_frequencies(site.tables) for site in sites):
                    lost = finding(codes.ROPE_FREQUENCIES, FREQUENCIES_LOST, remedy=NAME_THE_MODEL)
                    workspace.observed.outcomes.append(Failed(BUILT, lost))
        return workspace.quantization is not None

    def mend_rope(self) -> bool:
        """Replace each wrong RoPE by the model's, and return whether anything changed."""
        if not self.against.variants:
            return False
        stage("Looking for faults in the RoPE")
        is_mended = False
        tried: set[tuple[str, str]] = set()
        with suppress(RunError):
            for _ in range(MAX_ROUNDS):
                repairs = [
                    repair for repair in self._rope_repairs() if (repair.where, repair.fault) not in tried
                ]
                if not repairs:
                    break
                # What is put into a quantized file must be quantized too.
                if self._raise_old_opset() or (
                    self.workspace.quantization is None and self.dequantize(always=True)
                ):
                    continue
                tried |= {(repair.where, repair.fault) for repair in repairs}
                if not self._replace_ropes(repairs):
                    break
                is_mended = True
                self.workspace.file.follow_recorded_range()
        return is_mended

    def mend_attention(self) -> bool:
        """Give each layer the model's scale, soft cap and window, and return whether anything changed."""
        if self.against.lacks_attention:
            return False
        stage("Looking for faults in the attention layers")
        is_mended = False
        tried: set[tuple[str, str]] = set()
        with suppress(RunError):
            # One setting is mended in each round, since the cuts are those of the graph as it was.
            for _ in range(MAX_ROUNDS):
                evidence = self._compare_rope()
                if evidence is None:
                    break
                repairs = setting_repairs(prove_attention(evidence, self.against.variants))
                untried = (repair for repair in repairs if (repair.where, repair.setting.name) not in tried)
                repair = next((repair for repair in untried if self._may_set(repair.setting, evidence)), None)
                if repair is None:
                    break
                if self._raise_old_opset():
                    continue
                tried.add((repair.where, repair.setting.name))
                is_mended |= self._edit(MendAttention(self.workspace, repair, evidence.count))
        return is_mended

    def look_up_longrope(self) -> list[int]:
        """Give a right longrope lookup tables where the target needs them, and return its thresholds."""
        has_angles = sin_cos_count(self._model) and self._model.opset_imports[""] >= OLDEST_OPSET
        if not has_angles or not (self.gate.target.wants_lookups or self.workspace.quantized_angles):
            return []
        with suppress(RunError):
            found = detect_rope(self._model, self.workspace.file.feeder)
            variants = self.against.variants or own_longrope(found)
            if any(isinstance(variant.rope.schedule, Switched) for variant in variants):
                evidence = compare_rope(found, variants, self.gate.max_position)
                repairs = list(lookups_for(evidence, self.gate.max_position))
                self._replace_ropes(repairs)
                return [repair.rope.schedule.threshold or 0 for repair in repairs if repair.rope]
        return []

    @property
    def _model(self) -> ir.Model:
        return self.workspace.file.model

    def _rope_repairs(self) -> list[Repair]:
        evidence = self._compare_rope()
        if evidence is None:
            return []
        if any(not difference.is_gap for difference in evidence.differences()):
            # A right layer may only have been misread, and must then stay as it is.
            evidence = settled(evidence, prove_attention(evidence, self.against.variants))
        dependent = self.weight_dependent
        dependent.found |= {difference.code for difference in evidence.differences() if difference.excusable}
        if not self.can_judge_weights:
            dependent.undecided |= weights_may_explain(evidence)
        return list(repairs_for(evidence, self.gate.max_position, self.kept | dependent.undecided))

    def _replace_ropes(self, repairs: Sequence[Repair]) -> bool:
        rewrite = MendRope(self.workspace, repairs, self.gate.target, self.gate.max_position, self.tracer)
        return self._edit(rewrite)

    def _raise_old_opset(self) -> bool:
        """Raise an opset that lacks the operators of a repair. If so, the file must be read again."""
        is_old = self._model.opset_imports[""] < OLDEST_OPSET
        if is_old:
            self._evidence = None
            self.workspace.raise_opset(OLDEST_OPSET)
        return is_old

    def _may_set(self, setting: Setting, evidence: RopeEvidence) -> bool:
        """Tell whether a setting that differs is to be mended."""
        if setting.name != "scale":
            code = codes.ATTENTION_MASK if setting.name == "window" else codes.ATTENTION_SCORES
            return code.name not in self.gate.ignored
        # An amplitude that was kept looks like another scale.
        if any(difference.code is codes.ROPE_AMPLITUDE for difference in evidence.differences()):
            return False
        dependent = self.weight_dependent
        dependent.found.add(codes.ATTENTION_SCORES)
        if may_be_folded(setting) and not self.can_judge_weights:
            dependent.undecided.add(codes.ATTENTION_SCORES)
        return codes.ATTENTION_SCORES not in self.kept | dependent.undecided

    def _compare_rope(self) -> RopeEvidence | None:
        """Compare the file as it is now, or return None if it cannot be read. May raise RunError."""
        if self._evidence is not None:
            return self._evidence
        file = self.workspace.file
        reading = read_within_limits(file, self.against.position_range(self.gate.max_position), runnable=None)
        if reading.found is None:
            return None
        file.feeder = reading.feeder
        self._evidence = compare_rope(reading.found, self.against.variants, self.gate.max_position)
        return self._evidence

    def _edit(self, rewrite: Rewrite) -> bool:
        """Apply a rewrite, and return whether it changed anything."""
        self._evidence = None
        return rewrite(self._model).modified
