"""Whether a graph is valid ONNX, with onnxruntime's own operators told apart from unknown ones."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from rope_export.core.errors import summary
from rope_export.core.sizes import counted
from rope_export.core.targets import Target
from rope_export.onnx_files.external_data import (
    external_tensors,
    follow_links,
    is_absent,
    load_nested_tensors,
)
from rope_export.onnx_files.nodes import all_nodes, operator
from rope_export.onnx_files.reading import SMALLEST_WEIGHT_BYTES, forget_stale_declarations
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

RUNTIME_DOMAIN = "com.microsoft"
# The checker also says this of an initializer's value_info, which is no fault.
STALE = re.compile(r"Inferred (shape and existing shape differ|elem type differs)")
# By what the checker says.
REMEDIES = {
    r"No Op registered|No opset import": "Use only operators that its opset and domains have.",
    r"topologically sorted": "`rope-export fix` sorts the nodes. So does onnx_ir's TopologicalSortPass.",
    r"Range.*(type|Type)": "Give the range's bounds one type: torch.arange(0.5, n) needs a dtype.",
    r"[Ii]nferred shape and existing shape differ": "Remove the stale shapes from the graph's value_info.",
}


@cache
def _runtime_schemas() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in get_all_operator_schema())


def is_runtime_operator(node: ir.Node, opset: int) -> bool:
    """Some of them stand in the standard domain, such as SimplifiedLayerNormalization."""
    if node.domain:
        return node.domain.startswith("com.m") and (node.domain, node.op_type) in _runtime_schemas()
    if onnx.defs.has(node.op_type, opset):
        return False
    # It has the standard ones too, from the same opsets as ONNX, but for this one.
    return node.op_type == "LayerNormalization" or (
        not onnx.defs.has(node.op_type) and ("", node.op_type) in _runtime_schemas()
    )


def validity_findings(content: bytes | Path, model: ir.Model, target: Target) -> Iterator[Finding]:
    opset = model.opset_imports.get("", 1)
    by_operator = dict[str, list[ir.Node]]()
    for node in all_nodes(model):
        if is_runtime_operator(node, opset):
            by_operator.setdefault(operator(node), []).append(node)
    # A vendor's target has its own list, and reports what is not on it.
    if not target.runtime_operators and target.operators is None:
        for name, nodes in by_operator.items():
            message = f"{name} is onnxruntime's own ({counted(len(nodes), 'node')})."
            yield finding(codes.RUNTIME_OPERATOR, message, nodes[0])
    misplaced = {name for name, nodes in by_operator.items() if not nodes[0].domain}
    # A location is absolute once its link was followed, and the checker refuses links.
    as_it_is = not by_operator and not any(
        is_absent(tensor) or Path(tensor.location).is_absolute() for tensor in external_tensors(model)
    )
    error = _rejection(content) if as_it_is else None
    if not as_it_is or (error and STALE.search(str(error))):
        # onnxruntime infers the inner shapes anew, so stale ones matter only to other runtimes.
        error = _rejection(
            _checkable(content, misplaced, keeps_shapes=as_it_is and not target.runtime_operators)
        )
    if error:
        remedy = next((text for cause, text in REMEDIES.items() if re.search(cause, str(error))), None)
        yield finding(
            codes.INVALID, f"The full ONNX checker rejects the graph. {summary(error)}", remedy=remedy
        )


def _rejection(model: bytes | Path | onnx.ModelProto) -> Exception | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return error
    return None


def _stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The checker wants the bytes of a tensor inside a subgraph, and looks at none of them."""
    if is_absent(tensor) or tensor.nbytes > SMALLEST_WEIGHT_BYTES:
        return ir.tensor(np.zeros(tensor.shape.numpy(), tensor.dtype.numpy()), name=tensor.name)
    return ir.tensor(tensor.numpy().copy(), name=tensor.name)


def _checkable(content: bytes | Path, misplaced: set[str], keeps_shapes: bool) -> onnx.ModelProto:
    """A file for onnxruntime as the checker can take it, and with inputs in place of its weights."""
    model = (
        ir.load(content, "protobuf")
        if isinstance(content, Path)
        else ir.from_proto(onnx.load_from_string(content))
    )
    forget_stale_declarations(model)
    for node in all_nodes(model):
        if operator(node) in misplaced:
            node.domain = RUNTIME_DOMAIN
        # onnxruntime-genai declares some shapes wrongly, and onnxruntime infers them anew.
        for value in (value for value in node.outputs if not value.is_graph_output() and not keeps_shapes):
            value.shape = None
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        imports.setdefault(RUNTIME_DOMAIN, 1)
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and (
            isinstance(tensor, ir.ExternalTensor) or tensor.nbytes > SMALLEST_WEIGHT_BYTES
        ):
            del model.graph.initializers[name]
            value.const_value = None
            value.dtype = tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    follow_links(model)
    load_nested_tensors(model, _stand_in)
    return ir.to_proto(model)
