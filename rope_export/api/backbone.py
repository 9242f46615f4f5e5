"""`backbone`: make a whole model's RoPE exportable, export the model, and verify it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rope_export.api.checking import require_sizes_suit
from rope_export.api.shapes import Shape
from rope_export.core import codes
from rope_export.core.dtypes import DType, parse_dtype
from rope_export.core.errors import RequestError, RunError, UnsupportedError, root_cause
from rope_export.core.files import require_writable, scratch_beside
from rope_export.core.findings import finding, run_finding
from rope_export.core.results import Report, Subject
from rope_export.core.sizes import Grid, Size, parse_max_position
from rope_export.core.targets import Target, parse_target
from rope_export.graphs.plan import default_max_position, require_expressible
from rope_export.onnx_files.metadata import graph_metadata, position_range
from rope_export.onnx_files.reading import OpenModel, opened
from rope_export.onnx_files.writing import write_draft
from rope_export.rewrite.pipeline import repair
from rope_export.rules.everything import rule_findings
from rope_export.rules.interface import input_findings, opset_findings
from rope_export.runtimes.providers import Provider, available_provider
from rope_export.verification.inspection import look_inside
from rope_export.verification.running import FileRunner
from rope_export.verification.whole_model import arithmetic_unit

if TYPE_CHECKING:
    from rope_export.backbones.eager import Backbone
    from rope_export.backbones.loading import Model


def backbone(
    model: "Model",
    output: str | os.PathLike[str] | None = None,
    *,
    dtype: str = "fp32",
    provider: str = "cpu",
    target: str = "portable",
    part: str | None = None,
    grid: str | Grid | None = None,
    length: int | None = None,
    batch: int | None = None,
    max_position: int | None = None,
    ignore: str | Iterable[str] = (),
) -> Report:
    """`model` may also be a torch module, or a module with its inputs. It is left unpatched."""
    interface, aim, runtime = parse_dtype(dtype), parse_target(target), available_provider(provider)
    ignored, last = codes.parse_ignored(ignore), parse_max_position(max_position)
    size = Shape.of(grid, length, batch).model_size()
    if interface.name not in set(aim.dtypes) & set(runtime.dtypes):
        raise UnsupportedError(
            f"Target {aim.name} on {runtime.name} has no {interface.name}.", "Use fp32 or fp16."
        )
    if (aim.static or runtime.static) and size is None:
        raise RequestError(
            f"Target {aim.name} on {runtime.name} takes fixed sizes only.", "Add --grid or --length."
        )
    if output is not None:
        require_writable([Path(output)], [model] if isinstance(model, str | os.PathLike) else [])
    from rope_export.backbones.loading import load_backbone

    eager = load_backbone(model, part)
    request = _Request(eager, aim, runtime, interface, size, last)
    with scratch_beside(Path(output)) if output else tempfile.TemporaryDirectory() as scratch:
        return request.carry_out(Path(scratch), Path(output) if output else None, ignored)


class _Request:
    def __init__(
        self,
        eager: "Backbone",
        target: Target,
        provider: Provider,
        dtype: DType,
        size: Size | None,
        last: int | None,
    ) -> None:
        self.eager, self.target, self.provider, self.dtype, self.size = eager, target, provider, dtype, size
        self.subject = Subject(
            source=eager.name,
            label=eager.name,
            dtype=dtype.name,
            provider=provider.name,
            target=target.name,
            graph="model",
        )
        self._doubtful, self._all_swapped = list[Size](), False
        require_sizes_suit([size] if size else [], eager.inputs.grid)
        if size and size.batch > 1 and not eager.inputs.batched:
            raise RequestError("The model takes one image at a time.", "Leave out --batch.")
        if eager.takes("grid_thw"):
            raise UnsupportedError(
                "This vision tower builds its positions and attention windows in Python loops over grid_thw, "
                "so an export would be right for one grid only.",
                "Export its RoPE alone with `rope-export export --part vision`, which takes position_ids.",
            )
        # With a fixed size, no position past it can occur.
        self.last = size.longest_side - 1 if size and last is None else last
        if size and self.last is not None and size.longest_side > self.last + 1:
            raise RequestError(f"{size} goes past position {self.last}.", "Raise --max-position.")
        for rope in (rope for rope in eager.ropes if rope.integer_positions):
            reach = default_max_position(rope) if self.last is None else self.last
            require_expressible(rope, target, reach, provider.fp16_only)

    def carry_out(self, scratch: Path, output: Path | None, ignored: list[str]) -> Report:
        from rope_export.backbones.tracing import interface_of
        from rope_export.verification.gate import Gate

        report = Report()
        for folder in ("work", "draft"):
            (scratch / folder).mkdir()
        if (source := self._exported(scratch / "work", report)) is None:
            return report.ignore(ignored)
        draft, model = (
            write_draft(source, scratch / "draft" / (output.name if output else "model.onnx")),
            source.model,
        )
        for found in (
            *rule_findings(draft.path, model, self.target),
            *input_findings(model, interface_of(self.eager, self.target, self.dtype, self.size)),
            *opset_findings(model, self.target.opset),
        ):
            report.add_finding(self.subject, found)
        with FileRunner(draft.path, model, self.provider, self.subject, report) as runner:
            gate = Gate(self.eager, model, runner, arithmetic_unit(model, self.provider))
            gate.run(report, [self.size] if self.size else [], self._doubtful, self._all_swapped)
        if self.target.fp16_only or self.provider.fp16_only:
            look_inside(source, self.subject, True, report)
        if report.ignore(ignored).passed and output:
            report.written += draft.publish(output)
        return report

    def _exported(self, work: Path, report: Report) -> OpenModel | None:
        import torch

        from rope_export.backbones.patching import patch
        from rope_export.backbones.tracing import export_twin, twin_of

        twin = twin_of(self.eager.module, self.dtype)
        patched = patch(twin, target=self.target.name, max_position=self.last)
        report.changed += [
            f"{name}: {kind} was swapped for an exportable module" for name, kind in patched.swapped.items()
        ]
        report.left_alone += [f"{name}: {reason}" for name, reason in patched.left.items()]
        self._all_swapped = bool(patched.swapped) and not patched.left
        if not self.eager.inputs.batched:
            report.notes.append("The model takes one image at a time, so the graph's batch is 1.")
        try:
            model, self._doubtful = export_twin(twin, self.eager, self.target, self.dtype, self.size)
            source = opened(model, work)
            repaired = repair(source, self.subject, self.target, None, self.last)
        except torch.onnx.OnnxExporterError as error:
            report.add_finding(self.subject, finding(codes.EXPORT_FAILED, root_cause(error)))
            return None
        except RunError as error:
            report.add_finding(self.subject, run_finding(error, "The exported graph does not run"))
            return None
        report.extend(repaired)
        valid = position_range(patched.max_position)
        source.model.metadata_props.update(graph_metadata(self.target.name, "model", self.dtype.name, valid))
        return source
