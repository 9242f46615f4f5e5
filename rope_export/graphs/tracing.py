"""The one call of torch.onnx.export."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from rope_export.core.dtypes import Dims
from rope_export.graphs.quiet import quiet_exporter

# The dynamo exporter writes nothing older; `opsets` converts down from here.
OLDEST_TRACED_OPSET = 18


def export_arguments(
    examples: Mapping[str, Tensor], dims: Mapping[str, Dims], output_names: Sequence[str], opset: int
) -> dict[str, Any]:
    """Return the arguments of torch.onnx.export for a module whose forward takes `*inputs`.

    Args:
        examples: A tensor for each input, by its name.
        dims: The dimensions of each input. One that is given as a name is dynamic.
        output_names: The names of the outputs, in order.
        opset: The opset that is wanted. One that is too old to trace is raised.
    """
    dynamic_axes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, dim in enumerate(dims[name]) if isinstance(dim, str)}
        for name in examples
    )
    return {
        "args": tuple(examples.values()),
        "input_names": list(examples),
        "output_names": list(output_names),
        "dynamic_shapes": (dynamic_axes,) if any(dynamic_axes) else None,
        "opset_version": max(opset, OLDEST_TRACED_OPSET),
        "dynamo": True,
        "verbose": False,
    }


def traced_program(module: nn.Module, arguments: Mapping[str, Any]) -> torch.onnx.ONNXProgram:
    with quiet_exporter():
        program = torch.onnx.export(module, **arguments)
    assert program is not None
    return program


def trace(module: nn.Module, arguments: Mapping[str, Any]) -> ir.Model:
    return traced_program(module, arguments).model
