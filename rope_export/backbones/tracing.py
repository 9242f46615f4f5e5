"""Exports a patched copy of a model. The model itself stays as it is, to be the reference."""

import copy
import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from rope_export.backbones.assumptions import sizes_past_assumptions
from rope_export.backbones.axes import dynamic_dims, traced_size
from rope_export.backbones.calling import call, named_tensors
from rope_export.backbones.eager import Backbone
from rope_export.core.dtypes import FP16, Dims, DType, Interface
from rope_export.core.errors import RequestError, summary
from rope_export.core.sizes import Size
from rope_export.core.targets import Target
from rope_export.graphs.finishing import anonymise, name_axes
from rope_export.graphs.module import to_torch, torch_dtype
from rope_export.graphs.opsets import lower_opset
from rope_export.graphs.tracing import export_arguments, traced_program


class _Exported(nn.Module):
    def __init__(self, model: nn.Module, backbone: Backbone, names: list[str], dtype: DType) -> None:
        super().__init__()
        self.model, self.names, self.dtype, self.chosen = model, names, torch_dtype(dtype), backbone.exported
        self.inner_type = torch.float16 if dtype == FP16 else torch.float32
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(x.to(self.inner_type) if x.is_floating_point() else x for x in inputs)
        outputs = self.chosen(named_tensors(call(self.model, dict(zip(self.names, inputs, strict=True)))))
        # Each output needs a tensor of its own to bear its name, even if the model returns one twice.
        return tuple((y.to(self.dtype) if y.is_floating_point() else y).clone() for y in outputs.values())


def exportable_copy(module: nn.Module, dtype: DType) -> nn.Module:
    """It shares the weights, or has them in fp16. onnxruntime has no bf16 arithmetic, so bf16 keeps fp32."""
    weights = {
        id(weight): nn.Parameter(weight.half()) if dtype == FP16 and weight.is_floating_point() else weight
        for weight in module.parameters()
    }
    result = copy.deepcopy(module, weights)
    for config in (each.config for each in result.modules() if hasattr(each, "config")):
        if hasattr(config, "_experts_implementation"):
            # The one form of transformers' mixture of experts that the exporter can translate.
            config._experts_implementation = "batched_mm"
    return result


def interface_of(backbone: Backbone, target: Target, dtype: DType, size: Size | None) -> Interface:
    examples = backbone.inputs.make(size or traced_size(backbone.inputs))
    dims = {name: array.shape for name, array in examples.items()} if size else dynamic_dims(backbone.inputs)
    types = {"f": np.dtype(dtype.numpy), "i": np.dtype(target.index_type)}
    return {name: (types.get(array.dtype.kind, array.dtype), dims[name]) for name, array in examples.items()}


def output_names(backbone: Backbone, size: Size | None) -> list[str]:
    size = size or traced_size(backbone.inputs)
    inputs = backbone.inputs.make(size)
    try:
        outputs = backbone.exported(backbone.run(inputs, own_outputs_only=True)[0])
    except Exception as error:  # a model raises whatever its code does
        raise RequestError(
            f"The model does not run in PyTorch at {size}. {summary(error)}",
            "Check the description of its inputs, or give a size that it takes with --grid or --length.",
        ) from error
    # A graph cannot have an input and an output of one name.
    return [f"output.{name}" if name in inputs else name for name in outputs]


def export_copy(
    module: nn.Module, backbone: Backbone, target: Target, dtype: DType, size: Size | None
) -> tuple[ir.Model, list[Size]]:
    """The graph, and the sizes at which the trace itself says that it may not hold."""
    interface = interface_of(backbone, target, dtype, size)
    arrays = backbone.inputs.make(size or traced_size(backbone.inputs))
    examples = {name: to_torch(array.astype(interface[name][0])) for name, array in arrays.items()}
    dims = {name: shape for name, (_, shape) in interface.items()}
    # Never at opset 23, where the exporter fuses RoPE with tables that fail at batch 2.
    arguments = export_arguments(examples, dims, output_names(backbone, size), min(target.opset, 22))
    program = traced_program(_Exported(module, backbone, list(examples), dtype), arguments)
    model = program.model
    assert program.exported_program is not None
    anonymise(model)
    lower_opset(model, target.opset)
    name_axes(model.graph, dims | _output_dims(model.graph, dims))
    model.ir_version = target.ir_version
    return model, sizes_past_assumptions(program.exported_program, dims, traced_size(backbone.inputs))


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
