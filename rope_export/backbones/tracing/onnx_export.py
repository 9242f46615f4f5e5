"""Exports a patched copy of a model. The model itself stays as it is, to be the reference."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rope_export.backbones.calling import spare_copy
from rope_export.backbones.spellings.mending import Spellings
from rope_export.backbones.spellings.stored_values import short_buffers
from rope_export.backbones.tracing.graph_interface import Form
from rope_export.core.dtypes import FP16, Dims, DType, Interface
from rope_export.core.targets import Target
from rope_export.graphs.finishing import anonymise, name_axes
from rope_export.graphs.module import to_torch, torch_dtype
from rope_export.graphs.opsets import lower_opset
from rope_export.graphs.tracing import export_arguments, traced_program


class _Exported(nn.Module):
    def __init__(self, model: nn.Module, form: Form, spellings: Spellings, dtype: DType) -> None:
        super().__init__()
        self.model = model
        self.form = form
        self.spellings = spellings
        self.dtype = torch_dtype(dtype)
        self.inner_type = torch.float16 if dtype == FP16 else torch.float32
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(x.to(self.inner_type) if x.is_floating_point() else x for x in inputs)
        named = dict(zip(self.form.examples, inputs, strict=True))
        outputs = self.spellings.call(self.model, self.form.call, self.model, named)
        # Each output needs a tensor of its own to bear its name, even if the model returns one twice.
        return tuple((y.to(self.dtype) if y.is_floating_point() else y).clone() for y in outputs.values())


def exportable_copy(module: nn.Module, dtype: DType) -> nn.Module:
    """It shares the weights, or has them in fp16. onnxruntime has no bf16 arithmetic, so bf16 keeps fp32."""
    result = spare_copy(
        module, lambda own: nn.Parameter(own.half()) if dtype == FP16 and own.is_floating_point() else own
    )
    for each in result.modules():
        config: Any = getattr(each, "config", None)
        if hasattr(config, "_experts_implementation"):
            # The one form of transformers' mixture of experts that the exporter can translate.
            config._experts_implementation = "batched_mm"
        for name, buffer in each.named_buffers(recurse=False):
            if buffer.dtype in (torch.float64, torch.bfloat16):
                setattr(each, name, buffer.float())
    return result


def interface_of(form: Form, target: Target, dtype: DType) -> Interface:
    types = {"f": np.dtype(dtype.numpy), "i": np.dtype(target.index_type)}
    return {name: (types.get(x.dtype.kind, x.dtype), form.dims[name]) for name, x in form.examples.items()}


def export_copy(
    module: nn.Module, form: Form, spellings: Spellings, target: Target, dtype: DType
) -> tuple[ir.Model, torch.export.ExportedProgram]:
    interface = interface_of(form, target, dtype)
    examples = {name: to_torch(array.astype(interface[name][0])) for name, array in form.examples.items()}
    # Never at opset 23, where the exporter fuses RoPE with tables that fail at batch 2.
    arguments = export_arguments(examples, form.dims, form.outputs, min(target.opset, 22))
    spellings.buffers = short_buffers(module)
    program = traced_program(_Exported(module, form, spellings, dtype), arguments)
    model = program.model
    dims = _named_apart(form)
    assert program.exported_program is not None
    for value in [each for each in model.graph.inputs if each.name in form.optional and not each.uses()]:
        model.graph.inputs.remove(value)
    anonymise(model)
    lower_opset(model, target.opset)
    name_axes(model.graph, dims | _output_dims(model.graph, dims) | form.output_dims)
    model.ir_version = target.ir_version
    return model, program.exported_program


def _named_apart(form: Form) -> dict[str, Dims]:
    """onnxruntime takes two axes of one name to have one length, which two that follow one size need not."""
    names = dict[tuple[int | str, int], int | str]()
    counts = Counter[int | str]()
    for name, dims in form.dims.items():
        for dim, length in zip(dims, form.examples[name].shape, strict=True):
            if (dim, length) not in names:
                counts[dim] += 1
                names[dim, length] = dim if counts[dim] == 1 else f"{dim}_{counts[dim]}"
    return {
        name: tuple(names[each] for each in zip(dims, form.examples[name].shape, strict=True))
        for name, dims in form.dims.items()
    }


def _output_dims(graph: ir.Graph, dims: Mapping[str, Dims]) -> dict[str, Dims]:
    """The exporter's formulas, in the inputs' public names."""
    names = {
        str(traced): str(named)
        for value in graph.inputs
        for traced, named in zip(value.shape or (), dims[str(value.name)], strict=True)
    }
    return {
        str(value.name): tuple(
            re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), str(each))
            for each in value.shape or ()
        )
        for value in graph.outputs
    }
