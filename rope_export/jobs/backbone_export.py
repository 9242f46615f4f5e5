"""The steps of `backbone`: load a model, trace a patched copy, rewrite the graph, and verify it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from torch import nn

from rope_export.backbones.input_axes import traced_size
from rope_export.backbones.inputs import Image, Latents, OnlyExamples, Tokens
from rope_export.backbones.loading.image_ends import with_image_ends
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.reference.footprint import Footprint
from rope_export.backbones.spellings.mending import Spellings
from rope_export.backbones.spellings.survey import spellings_of
from rope_export.backbones.tracing.decoder_form import cached_form, has_several_axes
from rope_export.backbones.tracing.delta_rule import delta_rule_as_operator, require_no_loop
from rope_export.backbones.tracing.experts import experts_for
from rope_export.backbones.tracing.failures import export_finding, with_models_line
from rope_export.backbones.tracing.graph_interface import Form, plain_form
from rope_export.backbones.tracing.onnx_export import export_copy, exportable_copy, interface_of
from rope_export.backbones.tracing.quick_trace import quick_trace
from rope_export.backbones.tracing.size_branches import Branches, Trace, sizes_past_assumptions
from rope_export.backbones.tracing.swapping import swap_known
from rope_export.backbones.vision_towers import Patches
from rope_export.core.errors import RequestError, UnsupportedError
from rope_export.core.position_range import PositionRange
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.graphs.plan import require_expressible
from rope_export.jobs.backbone_request import BackboneRequest
from rope_export.jobs.verifying import verify_file
from rope_export.onnx_files.example_inputs import read_examples
from rope_export.onnx_files.metadata import (
    RANDOM,
    WEIGHTS,
    graph_metadata,
    position_range,
    record_image_ends,
    record_writer,
)
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.reading import with_weights_on_disk
from rope_export.onnx_files.writing import Draft, write_draft
from rope_export.request.against import against_backbone
from rope_export.request.picture import NOT_FOR_PICTURES, picture_examples, read_picture
from rope_export.request.sizes import require_sizes_suit, require_whole_blocks
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import may_be_due_to_fusion, rewrite_for
from rope_export.rewrite.quantized.weight_quantizing import QuantizeWeights
from rope_export.rules.interface import input_findings, opset_findings
from rope_export.sources.hub import located
from rope_export.system.stages import stage
from rope_export.verdict import codes
from rope_export.verdict.findings import finding, with_stack
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import BUILT, OUTPUTS, RULES, Failed, Passed, Unknown
from rope_export.verdict.results import Report, Subject
from rope_export.verification.inspection import apply_rules
from rope_export.verification.outputs.model_inputs import ModelInputs
from rope_export.verification.part_matching import matched
from rope_export.verification.whole_file import Scope, WholeFile

DROPPED_HEAD = (
    "The checkpoint is a {}, and its head is not in the file, which ends at last_hidden_state. "
    "A folder keeps it: -o FOLDER/."
)
TAKES_EMBEDDINGS = (
    "The decoder takes inputs_embeds. A folder has the embeddings and the tower too: -o FOLDER/."
)
PARTIAL_PATCHES = "The image's last {} rows and {} columns of pixels fill no whole patch."
# Any model that loads can run this many.
FEW_TOKENS = 1024
WORKS_WHEN_FIXED = "With a fixed size it exports: {} passes."
# The model's code may be the cause of these.
TRACING_FAULTS = [
    code.name for code in (codes.EXPORT_FAILED, codes.INVALID, codes.RUN_FAILED, codes.MISMATCH)
]


@dataclass(frozen=True)
class Export:
    """A model's graph, written as a draft that is yet to be verified."""

    file: OnnxFile
    draft: Draft
    form: Form
    # The sizes at which the model takes another branch than in its trace.
    branches: Branches
    # It holds what tracing and rewriting have found.
    workspace: Workspace
    spellings: Spellings


@dataclass(frozen=True)
class _Traced:
    file: OnnxFile
    form: Form
    branches: Branches
    spellings: Spellings


class BackboneJob:
    """One model on its way to a verified file. Its working files go into `scratch`."""

    def __init__(self, request: BackboneRequest, scratch: Path, loaded: Backbone | None = None) -> None:
        """Load the model, unless it is given. Raises RequestError if that fails, or it does not suit."""
        self._request = request
        self._gate = request.gate
        self._scratch = scratch
        self._picture = read_picture(request.options)
        self._ends = request.image_ends()
        self._examples = read_examples(request.options.inputs)
        self.model = loaded or self._load()
        inputs = self.model.inputs
        self._size = request.sizes.model_size(inputs.patch_size if isinstance(inputs, Image) else None)
        if self._picture and not isinstance(inputs, Image):
            raise RequestError(*NOT_FOR_PICTURES)
        self._require_size_suits()
        if isinstance(inputs, Tokens) and not self._gate.target.integer_arithmetic:
            raise UnsupportedError(
                f"Target {self._gate.target.name} cannot compute with token ids, masks or positions.",
                "Use it for an image model. For text, there are litert and webgpu.",
            )
        self._last_position = self._last_looked_up()
        self._observed = Observations()
        if self.model.dropped_head:
            self._observed.notes.append(DROPPED_HEAD.format(self.model.dropped_head))
        if self._size and any(self._size.remainder):
            self._observed.notes.append(PARTIAL_PATCHES.format(*self._size.remainder))
        self.subject = Subject(
            source=self.model.name,
            label=request.piece.label or self.model.name,
            dtype=request.options.quantize or request.dtype.name,
            provider=self._gate.provider.name,
            target=self._gate.target.name,
            graph="model",
        )

    def export_and_verify(self) -> tuple[Report, Export | None]:
        """Trace the model, write a draft for the target, and judge it. There is no draft if tracing fails."""
        report, export = self._attempt()
        faults = [found for found in report.findings if found.code in TRACING_FAULTS]
        failing_providers = {case.subject.provider for case in report.cases if case.status == "failed"}
        is_devices_fault = bool(failing_providers) and self._gate.provider.name not in failing_providers
        if report.passed or not faults or is_devices_fault:
            return report, export

        fixed_size = self._size_that_works()
        for index, found in enumerate(report.findings):
            if found not in faults:
                continue
            if export:
                found = with_models_line(found, export.spellings, export.branches.lines)
            if fixed_size:
                found = replace(found, remedy=f"{found.remedy} {WORKS_WHEN_FIXED.format(fixed_size)}")
            report.findings[index] = found
        return report, export

    def _size_that_works(self) -> str | None:
        """Return the option for a fixed size at which the model passes, if dynamic sizes were asked for."""
        inputs = self.model.inputs
        if self._size or self._request.options.cache or isinstance(inputs, Latents | OnlyExamples):
            return None
        size = traced_size(inputs)
        option = f"--grid {size.grid[0]}x{size.grid[1]}" if size.grid else f"--length {size.tokens}"
        stage(f"Trying {option}")
        sizes = replace(self._request.sizes, grid=size.grid, length=None if size.grid else size.tokens)
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            report, _ = BackboneJob(replace(self._request, sizes=sizes), scratch, self.model)._attempt()
        except RequestError:
            return None
        return option if report.passed else None

    def _attempt(self) -> tuple[Report, Export | None]:
        traced = self._traced()
        if traced is None:
            against = against_backbone(self.model)
            return self._gate.judge("backbone", self._observed, self.subject, against=against), None
        export = self._rewritten(traced, fuses_attention=True)
        report = self._verify(export)
        if may_be_due_to_fusion(report, export.workspace):
            unfused = self._rewritten(traced, fuses_attention=False)
            if (unfused_report := self._verify(unfused)).passed:
                return unfused_report, unfused
        return report, export

    def _traced(self) -> _Traced | None:
        model = self.model
        self._work.mkdir()

        # It is copied before it has run, since a model may keep tables for the sizes that it has seen.
        module = exportable_copy(model.module, self._request.dtype, experts_for(self._gate.target))
        model.lift_bf16()
        form = self._cached_form() if self._request.options.cache else plain_form(model, self._size)
        spellings = self._spellings()

        stage("Exporting")
        try:
            with delta_rule_as_operator(spellings, self._gate.target):
                file, branches = self._trace(module, form, spellings)
        except torch.onnx.OnnxExporterError as error:
            self._observed.outcomes.append(Failed(BUILT, with_stack(export_finding(error, spellings), error)))
            return None
        feeder = ModelInputs(model, file.model, self._sizes_to_try).reading_feeder
        return _Traced(file.fed_by(feeder), form, branches, spellings)

    def _cached_form(self) -> Form:
        model = self.model
        # genai feeds a plain decoder token ids, and positions on one axis.
        is_for_genai = self._gate.target.group_query
        takes_embeddings = self._request.piece.takes_embeddings
        takes_images = hasattr(getattr(model.module, "config", None), "vision_config") and has_several_axes(
            model
        )
        if takes_images and not is_for_genai and not takes_embeddings:
            takes_embeddings = True
            self._observed.notes.append(TAKES_EMBEDDINGS)
        return cached_form(model, self._size, self._request.sizes.past, takes_embeddings, is_for_genai)

    def _rewritten(self, traced: _Traced, fuses_attention: bool) -> Export:
        """Rewrite a copy of the traced graph for the target, and write it as a draft."""
        file = traced.file.clone()
        workspace = Workspace(file, fuses_attention=fuses_attention)
        workspace.observed.extend(self._observed)
        rewrite_for(workspace, self._gate.target, max_position=self._last_position)
        if self._request.options.quantize:
            stage("Quantizing the weights")
            QuantizeWeights(workspace, self._request.options.quantize)(file.model)
        workspace.observed.outcomes.append(Passed(BUILT))
        record_writer(file.model, "backbone")
        output = self._request.output
        path = Path(tempfile.mkdtemp(dir=self._scratch), output.name if output else "model.onnx")
        draft = write_draft(file, path, data_name=self._request.piece.data_name)
        return Export(
            file.stored_at(draft.path), draft, traced.form, traced.branches, workspace, traced.spellings
        )

    def _verify(self, export: Export) -> Report:
        gate = self._gate
        self._apply_rules(export)
        against, file = matched(against_backbone(self.model), export.file, self._sizes_to_try)
        examples = self._examples
        if self._picture:
            options = self._request.options
            source = located(options.model, options.revision, options.subfolder)
            examples = picture_examples(self._picture, options, source, against, file.signature)
        scope = Scope(
            gate.max_position,
            self._sizes_to_try,
            examples,
            self._request.options.min_snr,
            has_fixed_sizes=self._size is not None,
            is_own=True,
            branches=export.branches.sizes,
        )
        devices = gate.devices_for(export.file.model, self._work)
        whole = WholeFile(file, against, self.subject, scope, devices)

        def run() -> Observations:
            runs = whole.examine_runs()
            if runs.went_to_its_end(OUTPUTS):
                runs.outcomes += self._unexplored(export.branches)
            return runs

        return verify_file("backbone", gate, whole, export.workspace.observed, run)

    @property
    def _work(self) -> Path:
        return self._scratch / "work"

    @property
    def _sizes_to_try(self) -> list[Size]:
        """The fixed size, unless that is only one step of a decoder."""
        return [self._size] if self._size and not self._request.options.cache else []

    def _load(self) -> Backbone:
        options = self._request.options
        source = located(options.model, options.revision, options.subfolder)
        piece = self._request.piece
        wanted_outputs = {"logits": None} if options.cache or piece.keeps_head else None
        model = load_backbone(source, options.part, wanted_outputs, self._examples, piece.kind)
        if model.has_random_weights and options.output is not None and not options.random_weights:
            raise RequestError(
                f"{model.name} has no weights, so the file would not be the trained model.",
                "Name a folder that has them. To write the model with random weights, pass --random-weights.",
            )
        if self._examples and self._gate.static and not self._request.sizes.is_fixed:
            # The examples then give the fixed sizes.
            return replace(model, inputs=OnlyExamples.of(self._examples), from_config=None)
        return with_image_ends(model, self._ends)

    def _require_size_suits(self) -> None:
        size = self._size
        inputs = self.model.inputs
        if size is None and inputs.grid and self._gate.target.static_images:
            raise RequestError(
                f"Target {self._gate.target.name} takes images of a fixed size only.",
                "Add --image-size or --grid.",
            )
        if size is None:
            return
        if isinstance(inputs, Latents | OnlyExamples):
            raise RequestError(
                "--grid and --length do not say what all of this model's sizes are.",
                "Leave them out. For a target of fixed sizes, --inputs FILE.npz gives every one.",
            )
        require_sizes_suit([size], inputs.grid)
        require_whole_blocks(size, getattr(inputs, "merge", 1))
        if size.batch > 1 and (not inputs.batched or isinstance(inputs, Patches)):
            raise RequestError("The model takes one image at a time.", "Leave out --batch.")
        self._require_memory(size)

    def _require_memory(self, size: Size) -> None:
        """Refuse a size at which the model could be neither traced nor compared."""
        if size.tokens <= FEW_TOKENS or Footprint(self.model).fits_in_memory(Step(size)):
            return
        inputs = self.model.inputs
        cause = f"At {size}, the model would not fit in this machine's memory."
        if not (isinstance(inputs, Image) and size.grid and self._request.sizes.grid):
            raise RequestError(cause, "Give a smaller size, or use a larger machine.")
        height, width = (side * inputs.patch_size for side in size.grid)
        raise RequestError(
            f"{cause} A grid counts patches, so that is an image of {height}x{width} pixels.",
            f"For pixels, give --image-size {size.grid[0]}x{size.grid[1]}.",
        )

    def _last_looked_up(self) -> int | None:
        """Return the last position of the lookup tables, or None if they are to have their usual length.

        Raises:
            RequestError: The sizes go past --max-position, or the target cannot hold such tables.
        """
        gate = self._gate
        last = gate.max_position
        if self._size:
            needed = self._size.longest_side + (self._request.sizes.past or 0) - 1
            if last is not None and needed > last:
                raise RequestError(f"The sizes go past position {last}.", "Raise --max-position.")
            # No position of a sequence lies past its fixed length. Those of a grid need not start at 0.
            if last is None and not self.model.inputs.grid:
                last = needed
        for variant in self.model.variants:
            if variant.rope.integer_positions:
                built = PositionRange.to_build(variant.rope, gate.target, last)
                require_expressible(variant.rope, gate.target, built.last, gate.provider.fp16_only)
        return last

    def _spellings(self) -> Spellings:
        inputs = self.model.inputs
        spellings = spellings_of(self.model.module, inputs.make(self._size or traced_size(inputs)))
        if not self._size:
            require_no_loop(spellings, self._gate.target)
        return spellings

    def _trace(self, module: nn.Module, form: Form, spellings: Spellings) -> tuple[OnnxFile, Branches]:
        """Swap the module's known RoPE classes, and export it. Raises whatever the exporter does."""
        target = self._gate.target
        inputs = self.model.inputs
        observed = self._observed
        size = self._size or traced_size(inputs)

        patched = swap_known(module, target, self._last_position)
        for name, kind in patched.swapped.items():
            observed.changed.append(f"{name}: {kind} was swapped for an exportable module")
        for name, reason in patched.left.items():
            observed.left_alone.append(f"{name}: {reason}")
        if isinstance(inputs, Image) and not inputs.batched:
            observed.notes.append("The model takes one image at a time, so the graph's batch is 1.")

        model, program = export_copy(module, form, spellings, target, self._request.dtype)
        retrace = partial(quick_trace, self.model.module, inputs, spellings)
        branches = sizes_past_assumptions(Trace(program, form.dims, size, spellings.conditions), retrace)
        for what, where in spellings.mended.items():
            observed.changed.append(f"{where}: {what}")

        self._record_metadata(model, patched.max_position)
        return with_weights_on_disk(model, self._work), branches

    def _record_metadata(self, model: ir.Model, last_position: int | None) -> None:
        valid_range = position_range(last_position)
        if self._size and self._size.grid:
            valid_range |= {"grid": self._size.grid}
        dtype = self._request.dtype.name
        model.metadata_props.update(graph_metadata(self._gate.target.name, "model", dtype, valid_range))
        record_image_ends(model, self._ends)
        if self.model.has_random_weights:
            model.metadata_props[WEIGHTS] = RANDOM

    def _apply_rules(self, export: Export) -> None:
        """Apply the target's rules, and check that the exporter kept the inputs and the opset."""
        target = self._gate.target
        model = export.file.model
        observed = export.workspace.observed
        observed.extend(apply_rules(export.file, target, self.subject))
        optional = {
            *export.form.optional,
            *(["position_ids"] if export.file.signature.counts_positions else []),
        }
        unread = optional - {value.name for value in model.graph.inputs}
        interface = interface_of(export.form, target, self._request.dtype)
        wanted = {name: tensor for name, tensor in interface.items() if name not in unread}
        observed.add_findings(RULES, input_findings(model, wanted))
        observed.add_findings(RULES, opset_findings(model, target.opset))

    def _unexplored(self, branches: Branches) -> Iterator[Unknown]:
        """Yield a gap for each size in range past which the model may have a branch that nothing compared."""
        last = self._gate.max_position
        for size, reason in branches.unexplored.items():
            is_in_range = last is None or size.longest_side <= last + 1
            if is_in_range and not Footprint(self.model).limit_at(size):
                message = (
                    f"The model branches at {size}, and further branches could not be looked for: {reason}"
                )
                yield Unknown(OUTPUTS, "a branch was not explored", finding(codes.UNTESTED_RANGE, message))
