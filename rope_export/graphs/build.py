"""From a plan to the bytes of its ONNX file."""

from typing import Any

import numpy as np
import onnx_ir as ir

from rope_export.graphs.finishing import finish, renumber
from rope_export.graphs.module import RopeModule, to_torch
from rope_export.graphs.plan import Plan
from rope_export.graphs.tracing import export_arguments, trace
from rope_export.onnx_files.metadata import record_writer

# These are distinct and above 1, and none of them is a size that verification runs.
TRACED_DIMS = {"batch": 5, "heads": 6, "kv_heads": 7, "tokens": 47}
TRACED_GRID = (4, 11)


def plan_arguments(plan: Plan) -> dict[str, Any]:
    """Return the arguments of torch.onnx.export for the plan's module, with example inputs."""
    examples = {}
    for name, (dtype, dims) in plan.inputs.items():
        shape = [TRACED_DIMS[dim] if isinstance(dim, str) else dim for dim in dims]
        example = np.array(TRACED_GRID, dtype) if name == "grid" else np.zeros(shape, dtype)
        examples[name] = to_torch(example)
    input_dims = {name: dims for name, (_, dims) in plan.inputs.items()}
    return export_arguments(examples, input_dims, list(plan.outputs), plan.target.opset)


def build(plan: Plan) -> bytes:
    """Trace the plan's module, and return the bytes of its finished ONNX file."""
    dims = {name: dims for name, (_, dims) in (plan.inputs | plan.outputs).items()}
    traced = trace(RopeModule(plan), plan_arguments(plan))
    model = finish(traced, plan.target, dims, plan.metadata)
    renumber(model.graph)
    record_writer(model, "export")
    return ir.to_proto(model).SerializeToString(deterministic=True)
