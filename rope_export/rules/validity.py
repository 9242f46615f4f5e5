"""Checks that a graph is valid ONNX, and tells onnxruntime's own operators apart from unknown ones."""

import re
from collections.abc import Iterator
from functools import cache, cached_property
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
from rope_export.onnx_files.operator_groups import RUNTIME_DOMAIN
from rope_export.onnx_files.reading import SMALLEST_WEIGHT_BYTES, forget_stale_declarations
from rope_export.onnx_files.skeleton import Skeleton, read_skeleton
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

# The checker also says this of an initializer's value_info, which is no fault.
STALE = re.compile(r"Inferred (shape and existing shape differ|elem type differs)")
# Each key is a pattern in the checker's message.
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
    """Tell whether the node's operator is onnxruntime's own, and no part of ONNX at this opset."""
    if node.domain:
        return node.domain.startswith("com.m") and (node.domain, node.op_type) in _runtime_schemas()
    if onnx.defs.has(node.op_type, opset):
        return False
    # onnxruntime has the standard operators from the same opsets as ONNX, but has this one earlier.
    if node.op_type == "LayerNormalization":
        return True
    # Some of its own stand in the standard domain, such as SimplifiedLayerNormalization.
    return not onnx.defs.has(node.op_type) and ("", node.op_type) in _runtime_schemas()


class Checker:
    """The full ONNX checker on one file. It runs once, however many targets the file is held to."""

    def __init__(self, content: bytes | Path, model: ir.Model) -> None:
        """Take the serialised model or its path, and the same model, loaded."""
        self._content = content
        self.model = model
        # The objections to copies of the file, by whether they keep the declared shapes of inner values.
        self._copy_errors: dict[bool, Exception | None] = {}

    @cached_property
    def runtime_nodes(self) -> dict[str, list[ir.Node]]:
        """The nodes of onnxruntime's own operators, by operator."""
        opset = self.model.opset_imports.get("", 1)
        by_operator = dict[str, list[ir.Node]]()
        for node in all_nodes(self.model):
            if is_runtime_operator(node, opset):
                by_operator.setdefault(operator(node), []).append(node)
        return by_operator

    def error_for(self, target: Target) -> Exception | None:
        """Return the checker's objection to the file, or to a copy if it cannot take the file as it is."""
        if self._needs_copy:
            return self._copy_error(keeps_shapes=False)
        if self._file_error and STALE.search(str(self._file_error)):
            # onnxruntime infers the inner shapes anew, so stale ones matter only to other runtimes.
            return self._copy_error(keeps_shapes=not target.runtime_operators)
        return self._file_error

    @cached_property
    def _needs_copy(self) -> bool:
        return bool(self.runtime_nodes) or _has_uncheckable_weights(self.model)

    @cached_property
    def _file_error(self) -> Exception | None:
        if self._skeleton:
            error = _rejection(self._skeleton.content)
            if error is None or STALE.search(str(error)):
                return error
        # Any other objection to the skeleton may be only that its folder is not known.
        return _rejection(self._content)

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        return read_skeleton(self._content) if isinstance(self._content, Path) else None

    def _parsed_anew(self) -> ir.Model:
        if self._skeleton:
            return self._skeleton.parse()
        if isinstance(self._content, Path):
            return ir.load(self._content, "protobuf")
        return ir.from_proto(onnx.load_from_string(self._content))

    def _copy_error(self, keeps_shapes: bool) -> Exception | None:
        if keeps_shapes not in self._copy_errors:
            misplaced = {name for name, nodes in self.runtime_nodes.items() if not nodes[0].domain}
            self._copy_errors[keeps_shapes] = _rejection(
                _checkable(self._parsed_anew(), misplaced, keeps_shapes)
            )
        return self._copy_errors[keeps_shapes]


def validity_findings(checker: Checker, target: Target) -> Iterator[Finding]:
    """Yield a finding for each onnxruntime operator that the target lacks, and if the checker objects."""
    # A vendor's target has its own list, and reports what is not on it.
    if not target.runtime_operators and target.operators is None:
        for name, nodes in checker.runtime_nodes.items():
            message = f"{name} is onnxruntime's own ({counted(len(nodes), 'node')})."
            yield finding(codes.RUNTIME_OPERATOR, message, nodes[0])

    if error := checker.error_for(target):
        message = f"The full ONNX checker rejects the graph. {summary(error)}"
        yield finding(codes.INVALID, message, remedy=_remedy_for(error))


def _has_uncheckable_weights(model: ir.Model) -> bool:
    # A location is absolute once its link was followed, and the checker refuses links.
    return any(is_absent(tensor) or Path(tensor.location).is_absolute() for tensor in external_tensors(model))


def _remedy_for(error: Exception) -> str | None:
    for cause, remedy in REMEDIES.items():
        if re.search(cause, str(error)):
            return remedy
    return None


def _rejection(model: bytes | Path | onnx.ModelProto) -> Exception | None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        # The traceback would keep the copy in memory.
        return error.with_traceback(None)
    return None


def _stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a tensor in memory to stand for one in a subgraph: zeros, if it is large or absent.

    The checker wants the bytes of such a tensor, and looks at none of them.
    """
    if is_absent(tensor) or tensor.nbytes > SMALLEST_WEIGHT_BYTES:
        return ir.tensor(np.zeros(tensor.shape.numpy(), tensor.dtype.numpy()), name=tensor.name)
    return ir.tensor(tensor.numpy().copy(), name=tensor.name)


def _checkable(model: ir.Model, misplaced: set[str], keeps_shapes: bool) -> onnx.ModelProto:
    """Return a copy of a file for onnxruntime that the checker can take, with inputs in place of its weights.

    Args:
        model: The file's model, which is edited.
        misplaced: onnxruntime's operators in the standard domain, which are moved to its own.
        keeps_shapes: Whether the declared shapes of inner values stay.
    """
    forget_stale_declarations(model)

    for node in all_nodes(model):
        if operator(node) in misplaced:
            node.domain = RUNTIME_DOMAIN
        # onnxruntime-genai declares some shapes wrongly, and onnxruntime infers them anew.
        for value in node.outputs:
            if not keeps_shapes and not value.is_graph_output():
                value.shape = None
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    for function in model.functions.values():
        function.opset_imports.setdefault(RUNTIME_DOMAIN, 1)

    _turn_weights_into_inputs(model.graph)
    follow_links(model)
    load_nested_tensors(model, _stand_in)
    return ir.to_proto(model)


def _turn_weights_into_inputs(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None:
            continue
        if isinstance(tensor, ir.ExternalTensor) or tensor.nbytes > SMALLEST_WEIGHT_BYTES:
            del graph.initializers[name]
            value.const_value = None
            value.dtype = tensor.dtype
            value.shape = ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                graph.inputs.append(value)
