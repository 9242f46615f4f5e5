"""Exports a whole model as torch.onnx.export does by default, to time our files beside."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rope_export.backbones.reference.backbone import Backbone
from rope_export.backbones.spellings.mending import Spellings
from rope_export.backbones.tracing.experts import FOR_EACH_TOKEN
from rope_export.backbones.tracing.graph_interface import Form
from rope_export.backbones.tracing.onnx_export import export_copy, exportable_copy
from rope_export.core.dtypes import DType
from rope_export.core.targets import parse_target
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.reading import with_weights_on_disk
from rope_export.onnx_files.writing import write_draft

# The exporter's default.
STOCK_OPSET = 20


def write_stock_export(backbone: Backbone, form: Form, dtype: DType, folder: Path) -> OnnxFile:
    """Export the model with its own RoPE and its usual attention. Raises whatever the exporter does."""
    module: Any = exportable_copy(backbone.module, dtype, FOR_EACH_TOKEN)
    if getattr(module, "_supports_sdpa", False):
        # transformers chooses this by default. The model was loaded with eager attention, as the reference.
        module.set_attn_implementation("sdpa")
    target = replace(parse_target("portable"), opset=STOCK_OPSET, ir_version=10)
    model, _ = export_copy(module, form, Spellings(), target, dtype)
    file = with_weights_on_disk(model, folder)
    return file.stored_at(write_draft(file, folder / "stock.onnx").path)
