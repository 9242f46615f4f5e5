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
from rope_export.backbones.tracing.equal_layers import equal_layers
from rope_export.backbones.tracing.experts import use_experts
from rope_export.backbones.tracing.failures import node_lines
from rope_export.backbones.tracing.graph_interface import Form
from rope_export.backbones.tracing.mended_model import MendedModel
from rope_export.backbones.tracing.repeating import expand, tracing_once
from rope_export.core.dtypes import FP16, Dims, DType, Interface
from rope_export.core.targets import Target
from rope_export.graphs.finishing import anonymise, name_axes
from rope_export.graphs.module import to_torch, torch_dtype
from rope_export.graphs.opsets import lower_opset
from rope_export.graphs.quiet import quiet_exporter
from rope_export.graphs.tracing import export_arguments, traced_program
from rope_export.rewrite.opset import raise_opset
from rope_export.system.stages import stage

# At opset 23 the exporter fuses RoPE with tables that fail at batch 2.
MAX_TRACED_OPSET = 22
# optimum's names for the axes. transformers.js sizes an empty cache by batch_size.
AXIS_NAMES = {
    "batch": "batch_size",
    "tokens": "sequence_length",
    "past": "past_sequence_length",
    "total": "total_sequence_length",
    "cached_source": "past_encoder_sequence_length",
    "source": "encoder_sequence_length",
}


class _Exported(MendedModel):
    """Gives the model the inputs and outputs of `form`, with floats in the graph's type."""

    def __init__(self, model: nn.Module, form: Form, spellings: Spellings, dtype: DType) -> None:
        super().__init__(model, list(form.examples), spellings)
        self.form = form
        self.graph_type = dtype
        self.inner_type = torch.float16 if dtype == FP16 else torch.float32
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs = tuple(_cast_if_float(x, self.inner_type) for x in inputs)
        outputs = self.run_mended(self.form.call, inputs)
        results: list[Tensor] = []
        for output in outputs.values():
            result = _cast_if_float(output, torch_dtype(self.graph_type))
            # Each output needs a tensor of its own to bear its name, even if the model returns one twice.
            is_taken = any(result is other for other in (*inputs, *results))
            results.append(result.clone() if is_taken else result)
        return tuple(results)


def _cast_if_float(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != dtype else tensor


def exportable_copy(module: nn.Module, dtype: DType, experts: str) -> nn.Module:
    """Return a copy of a model to export. It shares the weights, or has them in fp16.

    onnxruntime has no bf16 arithmetic, so the copy for bf16 keeps fp32. `experts` names the form in
    which a mixture of experts from transformers is to run.
    """

    def exported_weight(weight: nn.Parameter) -> nn.Parameter:
        if dtype == FP16 and weight.is_floating_point():
            return nn.Parameter(weight.half())
        return weight

    result = spare_copy(module, exported_weight)
    for submodule in result.modules():
        config: Any = getattr(submodule, "config", None)
        if hasattr(config, "_experts_implementation"):
            use_experts(config, experts)
        for name, buffer in submodule.named_buffers(recurse=False):
            if buffer.dtype in (torch.float64, torch.bfloat16):
                setattr(submodule, name, buffer.float())
    return result


def interface_of(form: Form, target: Target, dtype: DType) -> Interface:
    """Return the type and the axes of each of the graph's inputs."""
    types = {"f": np.dtype(dtype.numpy), "i": np.dtype(target.index_type)}
    return {name: (types.get(x.dtype.kind, x.dtype), form.dims[name]) for name, x in form.examples.items()}


def export_copy(
    module: nn.Module, form: Form, spellings: Spellings, target: Target, dtype: DType
) -> tuple[ir.Model, torch.export.ExportedProgram]:
    """Export a model, and return the ONNX model with the traced program that it was made from.

    Args:
        module: The result of `exportable_copy`.
        form: The graph's inputs and outputs, and how the model is called with them.
        spellings: What to mend. The trace adds to it what it did mend.

    Raises:
        Exception: Whatever the model or the exporter raises.
    """
    interface = interface_of(form, target, dtype)
    examples = {name: to_torch(array.astype(interface[name][0])) for name, array in form.examples.items()}
    arguments = export_arguments(examples, form.dims, form.outputs, min(target.opset, MAX_TRACED_OPSET))
    spellings.buffers = short_buffers(module)
    exported = _Exported(module, form, spellings, dtype)
    program = spellings.tracing(lambda: _traced_with_repeats(exported, arguments))
    assert program.exported_program is not None

    model = program.model
    unread_inputs = [
        value for value in model.graph.inputs if value.name in form.optional and not value.uses()
    ]
    for value in unread_inputs:
        model.graph.inputs.remove(value)
    spellings.node_lines = node_lines(model)
    anonymise(model)
    lower_opset(model, target.opset)
    if model.opset_imports[""] < target.opset:
        raise_opset(model, target.opset)

    input_dims = _named_apart(form)
    dims = input_dims | _output_dims(model.graph, input_dims) | form.output_dims
    name_axes(model.graph, {name: tuple(map(_in_usual_words, axes)) for name, axes in dims.items()})
    model.ir_version = target.ir_version
    return model, program.exported_program


def _traced_with_repeats(exported: _Exported, arguments: Mapping[str, Any]) -> torch.onnx.ONNXProgram:
    """Trace equal layers once, or else every layer."""

    def new_model() -> nn.Module:
        return _Exported(spare_copy(exported.model), exported.form, exported.spellings, exported.graph_type)

    # The full trace gives the same graph, or the error that is the model's own.
    try:
        with quiet_exporter():
            layers = equal_layers(new_model, arguments["args"])
        if layers:
            with tracing_once(exported, layers):
                program = traced_program(exported, arguments)
            expand(program.model)
            return program
    except Exception:  # The model and the exporter raise many kinds.
        stage("Exporting each layer by itself")
    return traced_program(exported, arguments)


def _in_usual_words(dim: int | str) -> int | str:
    """Return an axis's name or formula with the names that other exporters use."""
    if isinstance(dim, int):
        return dim
    return re.sub(rf"(?<![a-z])({'|'.join(AXIS_NAMES)})(?![a-z])", lambda word: AXIS_NAMES[word[0]], dim)


def _named_apart(form: Form) -> dict[str, Dims]:
    """Return the inputs' axes, with a number after each name that an axis of another length already has.

    onnxruntime takes two axes of one name to have one length, which two that follow one size need not.
    """
    axis_names: dict[tuple[int | str, int], int | str] = {}
    lengths_seen = Counter[int | str]()
    renamed: dict[str, Dims] = {}
    for input_name, dims in form.dims.items():
        axes = list(zip(dims, form.examples[input_name].shape, strict=True))
        for dim, length in axes:
            if (dim, length) not in axis_names:
                lengths_seen[dim] += 1
                axis_names[dim, length] = dim if lengths_seen[dim] == 1 else f"{dim}_{lengths_seen[dim]}"
        renamed[input_name] = tuple(axis_names[axis] for axis in axes)
    return renamed


def _output_dims(graph: ir.Graph, input_dims: Mapping[str, Dims]) -> dict[str, Dims]:
    """Return the exporter's formulas for the outputs' axes, in the public names of the inputs' axes."""
    public_names = {}
    for value in graph.inputs:
        for traced, public in zip(value.shape or (), input_dims[str(value.name)], strict=True):
            public_names[str(traced)] = str(public)

    def in_public_names(dim: object) -> str:
        # The exporter's symbols are s0, s1 and so on.
        return re.sub(r"\bs\d+\b", lambda symbol: public_names.get(symbol[0], symbol[0]), str(dim))

    return {str(value.name): tuple(map(in_public_names, value.shape or ())) for value in graph.outputs}
