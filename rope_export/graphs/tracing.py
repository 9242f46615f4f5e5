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
    """For a module whose forward takes `*inputs`. A dimension given as a name is dynamic."""
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, dim in enumerate(dims[name]) if isinstance(dim, str)}
        for name in examples
    )
    return {
        "args": tuple(examples.values()),
        "input_names": list(examples),
        "output_names": list(output_names),
        "dynamic_shapes": (dynamic,) if any(dynamic) else None,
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
