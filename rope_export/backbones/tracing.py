"""Exports a patched twin of a model. The model itself stays as it is, to be the reference."""

import copy
import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rope_export.backbones.assumptions import sizes_past_assumptions
from rope_export.backbones.eager import MAIN_OUTPUT, Backbone, call
from rope_export.backbones.inputs import dynamic_dims, traced_size
from rope_export.core.dtypes import FP16, Dims, DType, Interface
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.graphs.finishing import anonymise, name_axes
from rope_export.graphs.module import to_torch, torch_dtype
from rope_export.graphs.opsets import lower_opset
from rope_export.graphs.tracing import export_arguments, traced_program


class _Exported(nn.Module):
    def __init__(self, model: nn.Module, names: list[str], dtype: DType) -> None:
        super().__init__()
        self.model, self.names, self.dtype = model, names, torch_dtype(dtype)
        self.inner_type = torch.float16 if dtype == FP16 else torch.float32
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        inputs = tuple(x.to(self.inner_type) if x.is_floating_point() else x for x in inputs)
        outputs = call(self.model, dict(zip(self.names, inputs, strict=True)))
        return outputs.get(MAIN_OUTPUT, next(iter(outputs.values()))).to(self.dtype)


def twin_of(module: nn.Module, dtype: DType) -> nn.Module:
    """It shares the weights, or has them in fp16. onnxruntime has no bf16 arithmetic, so bf16 keeps fp32."""
    weights = {
        id(weight): nn.Parameter(weight.half()) if dtype == FP16 and weight.is_floating_point() else weight
        for weight in module.parameters()
    }
    twin = copy.deepcopy(module, weights)
    for config in {
        id(each.config): each.config for each in twin.modules() if hasattr(each, "config")
    }.values():
        if hasattr(config, "_experts_implementation"):
            # The one form of transformers' mixture of experts that the exporter can translate.
            config._experts_implementation = "batched_mm"
    return twin


def interface_of(backbone: Backbone, target: Target, dtype: DType, size: Size | None) -> Interface:
    examples, dims = backbone.inputs.make(size or traced_size(backbone.inputs)), dynamic_dims(backbone.inputs)
    types = {"f": np.dtype(dtype.numpy), "i": np.dtype(target.index_type)}
    return {
        name: (types.get(array.dtype.kind, array.dtype), array.shape if size else dims[name])
        for name, array in examples.items()
    }


def export_twin(
    twin: nn.Module, backbone: Backbone, target: Target, dtype: DType, size: Size | None
) -> tuple[ir.Model, list[Size]]:
    """The graph, and the sizes at which the trace itself says that it may not hold."""
    interface = interface_of(backbone, target, dtype, size)
    arrays = backbone.inputs.make(size or traced_size(backbone.inputs))
    examples = {name: to_torch(array.astype(interface[name][0])) for name, array in arrays.items()}
    dims = {name: shape for name, (_, shape) in interface.items()}
    # Never at opset 23, where the exporter fuses RoPE with tables that fail at batch 2.
    arguments = export_arguments(examples, dims, [MAIN_OUTPUT], min(target.opset, 22))
    program = traced_program(_Exported(twin, list(examples), dtype), arguments)
    model = program.model
    assert program.exported_program is not None
    anonymise(model)
    lower_opset(model, target.opset)
    name_axes(model.graph, dims | {MAIN_OUTPUT: _output_dims(model.graph, dims)})
    model.ir_version = target.ir_version
    return model, sizes_past_assumptions(program.exported_program, dims, traced_size(backbone.inputs))


def _output_dims(graph: ir.Graph, dims: Mapping[str, Dims]) -> Dims:
    """The exporter's formulas, in the inputs' public names."""
    names = {
        str(traced): str(named)
        for value in graph.inputs
        for traced, named in zip(value.shape or (), dims[str(value.name)], strict=True)
    }
    formulas = map(str, graph.outputs[0].shape or ())
    return tuple(
        re.sub(r"\bs\d+\b", lambda symbol: names.get(symbol[0], symbol[0]), each) for each in formulas
    )
