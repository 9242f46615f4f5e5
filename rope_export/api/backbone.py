"""`backbone`: make a whole model's RoPE exportable, export the model, and verify it."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.api.against import against_backbone
from rope_export.api.options import BackboneOptions, taking
from rope_export.api.requests import Gate, Shape, require_sizes_suit
from rope_export.core import codes
from rope_export.core.dtypes import DType, parse_dtype
from rope_export.core.errors import RequestError, UnsupportedError, root_cause
from rope_export.core.files import scratch_beside
from rope_export.core.findings import finding
from rope_export.core.protection import writing
from rope_export.core.results import Report, Subject
from rope_export.core.sizes import Size
from rope_export.graphs.plan import default_max_position, require_expressible
from rope_export.onnx_files.metadata import graph_metadata, position_range
from rope_export.onnx_files.reading import OpenModel, opened
from rope_export.onnx_files.writing import write_draft
from rope_export.rewrite.base import Workspace
from rope_export.rewrite.pipeline import rewrite_for
from rope_export.rules.interface import input_findings, opset_findings
from rope_export.verification.inspection import apply_rules, require_reach, show_signature
from rope_export.verification.whole_file import Runnable, WholeFile

if TYPE_CHECKING:
    from rope_export.backbones.eager import Backbone


@taking(BackboneOptions)
def backbone(options: BackboneOptions) -> Report:
    """Export a patched copy of a model, and write `output` if it agrees with the model.

    `model` may also be a torch module, or a module with its inputs. It is left unpatched.
    Raises RequestError where the command line ends with status 2.
    """
    gate, dtype, size = Gate.of(options), parse_dtype(options.dtype), Shape.of(options).model_size()
    where = f"Target {gate.target.name} on {gate.provider.name}"
    if dtype.name not in set(gate.target.dtypes) & set(gate.provider.dtypes):
        raise UnsupportedError(f"{where} has no {dtype.name}.", "Use fp32 or fp16.")
    if gate.static and size is None:
        raise RequestError(f"{where} takes fixed sizes only.", "Add --grid or --length.")
    output = None if options.output is None else Path(options.output)
    with writing([output]), scratch_beside(output) if output else tempfile.TemporaryDirectory() as scratch:
        from rope_export.backbones.loading import load_backbone

        export = _Export(load_backbone(options.model, options.part), gate, dtype, size)
        return export.carry_out(Path(scratch), output).after_running("backbone", "fix")


class _Export:
    def __init__(self, model: "Backbone", gate: Gate, dtype: DType, size: Size | None) -> None:
        self._model, self._gate, self._dtype, self._size = model, gate, dtype, size
        self._report, self._sizes = gate.new_report(), [size] if size else []
        self._subject = Subject(
            source=model.name,
            label=model.name,
            dtype=dtype.name,
            provider=gate.provider.name,
            target=gate.target.name,
            graph="model",
        )
        require_sizes_suit(self._sizes, model.inputs.grid)
        if size and size.batch > 1 and not model.inputs.batched:
            raise RequestError("The model takes one image at a time.", "Leave out --batch.")
        if model.takes("grid_thw"):
            raise UnsupportedError(
                "This vision tower builds its positions and attention windows in Python loops over grid_thw, "
                "so an export would be right for one grid only.",
                "Export its RoPE alone with `rope-export export --part vision`, which takes position_ids.",
            )
        # With a fixed size, no position past it can occur.
        self._last = size.longest_side - 1 if size and gate.max_position is None else gate.max_position
        if size and self._last is not None and size.longest_side > self._last + 1:
            raise RequestError(f"{size} goes past position {self._last}.", "Raise --max-position.")
        for rope in (each.rope for each in model.variants if each.rope.integer_positions):
            reach = default_max_position(rope) if self._last is None else self._last
            require_expressible(rope, gate.target, reach, gate.provider.fp16_only)

    def carry_out(self, scratch: Path, output: Path | None) -> Report:
        import torch

        from rope_export.backbones.tracing import interface_of
        from rope_export.verification.model_inputs import ModelInputs

        gate, report, subject = self._gate, self._report, self._subject
        work, drafts = scratch / "work", scratch / "draft"
        for folder in (work, drafts):
            folder.mkdir()
        try:
            source, branches = self._exported(work)
        except torch.onnx.OnnxExporterError as error:
            report.add_finding(subject, finding(codes.EXPORT_FAILED, root_cause(error)))
            return report.ignore(gate.ignored)
        feeder = ModelInputs(self._model, source.model, self._sizes).feeder
        rewrite_for(Workspace(source, feeder, subject, report), gate.target, None, self._last)
        draft = write_draft(source, drafts / (output.name if output else "model.onnx"))
        apply_rules(draft.path, source.model, gate.target, subject, report)
        wanted = interface_of(self._model, gate.target, self._dtype, self._size)
        for found in (
            *input_findings(source.model, wanted),
            *opset_findings(source.model, gate.target.opset),
        ):
            report.add_finding(subject, found)
        show_signature(feeder.signature, subject, report)
        file = WholeFile(
            source.model,
            feeder,
            against_backbone(self._model),
            subject,
            report,
            gate.max_position,
            self._sizes,
        )
        file.judge(
            Runnable(source, draft.path, work, gate.provider, gate.further_providers(source.model)), branches
        )
        if gate.fp16_device:
            file.tell_angles(fp16_device=True)
        require_reach(gate.max_position, subject, report.ignore(gate.ignored))
        if report.ignore(gate.ignored).passed and output:
            report.written += draft.publish(output)
        return report

    def _exported(self, work: Path) -> tuple[OpenModel, list[Size]]:
        from rope_export.backbones.patching import patch
        from rope_export.backbones.tracing import export_copy, exportable_copy

        target, report = self._gate.target, self._report
        module = exportable_copy(self._model.module, self._dtype)
        patched = patch(module, target=target.name, max_position=self._last)
        report.changed += [
            f"{name}: {kind} was swapped for an exportable module" for name, kind in patched.swapped.items()
        ]
        report.left_alone += [f"{name}: {reason}" for name, reason in patched.left.items()]
        if not self._model.inputs.batched:
            report.notes.append("The model takes one image at a time, so the graph's batch is 1.")
        model, branches = export_copy(module, self._model, target, self._dtype, self._size)
        valid = position_range(patched.max_position)
        model.metadata_props.update(graph_metadata(target.name, "model", self._dtype.name, valid))
        return opened(model, work), branches
