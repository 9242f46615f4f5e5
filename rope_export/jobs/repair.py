"""The steps of `fix`: mend the RoPE, rewrite for the target, and prove the draft."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations
from pathlib import Path
from typing import Self

from rope_export.core.errors import RunError
from rope_export.core.position_range import PositionRange
from rope_export.core.scenarios import Step
from rope_export.jobs.genai_limits import as_its_provider_runs, within_context
from rope_export.jobs.mending import Mender, WeightDependent
from rope_export.jobs.verifying import verify_file
from rope_export.onnx_files.example_inputs import Examples, read_examples
from rope_export.onnx_files.metadata import record_last_position, record_writer, recorded_last_position
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.reading import open_file
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.request.against import load_against
from rope_export.request.gate import Gate
from rope_export.request.options import FixOptions
from rope_export.request.picture import picture_examples, read_picture
from rope_export.request.sizes import FixedSizes, fixed_step, require_runnable
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import may_be_due_to_fusion, normalise, rewrite_for, target_for_file
from rope_export.rewrite.quantized.requantizing import quantize_moved_values
from rope_export.rewrite.rotations.joined_tables import with_tables_joined
from rope_export.rewrite.rotations.replacing import tracer_elsewhere
from rope_export.runtimes.ort import open_session
from rope_export.sources.hub import located
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.codes import Code
from rope_export.verdict.findings import finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import BUILT, RUNS, UNCHANGED, Failed, Passed
from rope_export.verdict.results import Report, Subject
from rope_export.verification.against import Against
from rope_export.verification.inspection import apply_rules, file_subject
from rope_export.verification.repair_proof import Baseline, RepairProof
from rope_export.verification.whole_file import Scope, WholeFile

FROZEN_THRESHOLD = (
    "The file's frequencies are fixed. If its model uses dynamic or longrope scaling, the threshold was "
    "frozen at export, which the file alone cannot show. --against finds and mends that."
)
# The weights of a file can be reordered or scaled to suit a difference of these kinds.
EXCUSABLE = (codes.ROPE_PAIRING, codes.ROPE_AMPLITUDE, codes.ATTENTION_SCORES)
NOTHING_TO_CHANGE = "There was nothing to change."
NO_REPAIR = "The file's fault is none that can be repaired here."
CANNOT_LOAD = "A file that does not load cannot be repaired. Export the model with `rope-export backbone`."


@dataclass(frozen=True)
class _Repaired:
    workspace: Workspace
    # What the result must agree with. None if nothing changed but the RoPE, which the model then judges.
    baseline: Baseline | None


@dataclass
class RepairJob:
    """One file on its way to a proven repair. Its working files go into `scratch`."""

    options: FixOptions
    gate: Gate
    original: OnnxFile
    against: Against
    # The sizes to fix the file at, if any.
    fixed: Step | None
    examples: Examples | None
    scratch: Path
    # For a file of a folder: its name in the report, and that of its external data.
    label: str | None = None
    data_name: str | None = None
    # For a decoder of onnxruntime-genai: the context_length and the row of the long table that it is to have.
    context_length: int | None = None
    long_table_start: int | None = None
    _weight_dependent: WeightDependent = field(default_factory=WeightDependent, init=False)

    @classmethod
    def load(
        cls, options: FixOptions, gate: Gate, sizes: FixedSizes, scratch: Path, in_folder: bool = False
    ) -> Self:
        """Read the file and the model. Raises RequestError if that fails, or the sizes do not suit them."""
        examples = read_examples(options.inputs)
        # Only a user's own inputs need the size to be loaded, and they are no image.
        size = None if sizes.pixels else sizes.model_size()
        stage(f"Reading {os.fspath(options.file)}")
        file = open_file(Path(options.file), scratch)
        against, file = load_against(options, file, [size] if size else [], examples, in_folder=in_folder)
        gate = replace(gate, target=target_for_file(gate.target, file.model))
        fixed = fixed_step(sizes, file.signature, gate.target) if against.has_rope else None
        return cls(options, gate, file, against, fixed, examples, scratch)

    def reach(self, count: int) -> None:
        """Make the result take this many positions, even past the model's context or the file's range."""
        recorded = self.original.signature.last_position
        wanted = self.against.position_range(max_position=None)
        is_past_model = wanted is not None and count > wanted.count
        is_past_file = recorded is not None and count > recorded + 1
        if is_past_model or is_past_file:
            self.gate = replace(self.gate, max_position=count - 1)

    def verify_unchanged(self) -> Report:
        """Judge the file as it is. That is all that a part with no RoPE gets."""
        file = self.original
        devices = self.gate.devices_for(file.model, self.scratch)
        whole = WholeFile(file, self.against, self.subject, Scope(), devices)
        return verify_file("check", self.gate, whole, apply_rules(file, self.gate.target, self.subject))

    def repair_and_verify(self) -> tuple[Report, Draft | None]:
        """Return the first attempt that passes, or else the one that mends everything."""
        try:
            # The rewrites rely on a graph that the runtime accepts.
            open_session(self.original)
        except RunError as error:
            found = finding(codes.RUN_FAILED, f"The file does not load: {error}", remedy=CANNOT_LOAD)
            observed = Observations(outcomes=[Failed(RUNS, found)])
            return self.gate.judge("fix", observed, self.subject, against=self.against), None

        ignored = {code for code in EXCUSABLE if code.name in self.gate.ignored}
        report, draft = self._attempt(kept=ignored)
        if report.passed or not self.against.backbone:
            return report, draft

        # Only the outputs tell whether the file's own pairing, amplitude or scale suits its weights.
        doubtful = [code for code in EXCUSABLE if code in self._weight_dependent.found - ignored]
        for count in range(1, len(doubtful) + 1):
            for kept in combinations(doubtful, count):
                other_report, other_draft = self._attempt(kept={*ignored, *kept})
                if other_report.passed:
                    return other_report, other_draft
        return report, draft

    def _attempt(self, kept: set[Code]) -> tuple[Report, Draft]:
        """Repair and verify. If fused attention may be why that fails, try again without."""
        repaired = self._repair(kept, fuses_attention=True)
        report, draft = self._verify(repaired)
        if may_be_due_to_fusion(report, repaired.workspace):
            unfused_report, unfused_draft = self._verify(self._repair(kept, fuses_attention=False))
            if unfused_report.passed:
                return unfused_report, unfused_draft
        return report, draft

    @cached_property
    def subject(self) -> Subject:
        name = self.label or os.fspath(self.options.file)
        return file_subject(name, self.original.model, self.gate.provider.name, self.gate.target)

    @property
    def _last_looked_up(self) -> int | None:
        """The last position of new lookup tables. They reach the end of the model's context at least."""
        gate = self.gate
        ranges = (
            PositionRange.to_build(variant.rope, gate.target, gate.max_position)
            for variant in self.against.variants
        )
        return max((own.last for own in ranges), default=gate.max_position)

    def _repair(self, kept: set[Code], fuses_attention: bool) -> _Repaired:
        """Mend a copy of the file, apart from the differences in `kept`, and rewrite it for the target."""
        workspace = Workspace(self.original.clone(), fuses_attention=fuses_attention)
        can_judge_weights = self.against.backbone is not None or self.options.same_weights
        with ExitStack() as stack:
            tracer = tracer_elsewhere(stack)
            mender = Mender(
                workspace, self.against, self.gate, tracer, kept, can_judge_weights, self._weight_dependent
            )
            normalise(workspace)
            is_dequantized = mender.dequantize()
            is_rope_mended = mender.mend_rope()
            is_attention_mended = mender.mend_attention()
            is_mended = is_dequantized or is_rope_mended or is_attention_mended

            # The rewrites that follow must not change what this file computes.
            if is_mended:
                baseline = workspace.file.clone()
                quantize_moved_values(baseline.model)
            else:
                baseline = self.original.fed_by(workspace.file.feeder)
            changes = len(workspace.observed.changed)
            thresholds = mender.look_up_longrope()
            rewrite_for(workspace, self.gate.target, self.fixed, self._last_looked_up, tracer)
        workspace.observed.outcomes.append(Passed(BUILT))

        is_rewritten = len(workspace.observed.changed) > changes
        if is_mended and not is_dequantized and not is_rewritten:
            return _Repaired(workspace, baseline=None)
        table_step = float(workspace.quantization.symmetric(1).scale) if workspace.quantization else 0.0
        return _Repaired(workspace, Baseline(baseline, thresholds, table_step))

    def _verify(self, repaired: _Repaired) -> tuple[Report, Draft]:
        """Write the draft, and hold it to the file that it came from and to everything that `check` asks."""
        gate = self.gate
        observed = repaired.workspace.observed
        file = repaired.workspace.file
        self._record_range(file)
        if self.long_table_start:
            assert self.context_length is not None
            file = with_tables_joined(file, self.long_table_start, self.context_length)
            if recorded_last_position(file.model) is not None:
                # The stored table ends with the context, however far the computed one reached.
                record_last_position(file.model, self.context_length - 1)
                file.follow_recorded_range()
        require_runnable(file.signature, gate.provider)
        record_writer(file.model, "fix")
        path = Path(tempfile.mkdtemp(dir=self.scratch), Path(self.options.output).name)
        draft = write_draft(file, path, file.folder != self.scratch, self.data_name)
        file = file.stored_at(draft.path)

        observed.extend(apply_rules(file, gate.target, self.subject))
        scope = self._scope(file)
        if self.context_length:
            file, scope = within_context(file, scope, self.against, self.context_length)
        if self.long_table_start:
            file = as_its_provider_runs(file, self.long_table_start, self.scratch)
        devices = gate.devices_for(file.model, self.scratch)
        whole = WholeFile(file, self.against, self.subject, scope, devices)
        self._describe_ropes(whole, observed)
        report = verify_file("fix", gate, whole, observed, partial(self._run, whole, repaired.baseline))
        if not observed.changed:
            report.notes.append(NOTHING_TO_CHANGE if report.passed else NO_REPAIR)
        return report, draft

    def _record_range(self, file: OnnxFile) -> None:
        """Raise the last position in the metadata to the one asked for, which the checks must reach."""
        recorded = recorded_last_position(file.model)
        asked = self.gate.max_position
        if (
            recorded is not None
            and asked is not None
            and recorded < asked
            and not file.signature.two_dimensional
        ):
            record_last_position(file.model, asked)
        file.follow_recorded_range()

    def _scope(self, file: OnnxFile) -> Scope:
        options = self.options
        examples = self.examples
        if picture := read_picture(options):
            source = located(options.against, options.revision, options.subfolder)
            examples = picture_examples(picture, options, source, self.against, file.signature)
        return Scope(
            self.gate.max_position,
            [self.fixed.size] if self.fixed and self.against.takes_grids(file.signature) else [],
            examples,
            self.options.min_snr,
            has_fixed_sizes=self.fixed is not None,
            is_own=True,
            unmended=self._weight_dependent.undecided,
        )

    def _run(self, whole: WholeFile, baseline: Baseline | None) -> Observations:
        """Run the result beside the baseline, and beside the model if it has weights."""
        proof = RepairProof(whole, self.gate.provider)
        runs = proof.runs_where_original_does(self.original)
        if baseline:
            runs.extend(proof.compare_with(baseline, self.original.signature))
        else:
            runs.outcomes.append(Passed(UNCHANGED))
        if self.against.backbone or not baseline:
            runs.extend(whole.examine_runs())
        return runs

    def _describe_ropes(self, whole: WholeFile, observed: Observations) -> None:
        if self.against.variants:
            # The report sets the model's numbers beside the result's RoPE, and not beside the original's.
            observed.ropes = []
            observed.extend(whole.describe_ropes())
        elif not self.against.backbone and not whole.is_grid:
            has_fixed_frequencies = any(rope.frequencies and not rope.threshold for rope in observed.ropes)
            if has_fixed_frequencies:
                observed.notes.append(FROZEN_THRESHOLD)
