"""Inlines a model's own functions where they are called."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from rope_export.core.errors import RequestError, summary

# A file may carry a body for these, for other runtimes. onnxruntime runs its own kernel.
KERNELS = (("com.microsoft", "RotaryEmbedding", ""), ("com.microsoft", "GroupQueryAttention", ""))


def inline_functions(model: ir.Model) -> None:
    """Inline every function in place, or raise RequestError."""
    try:
        InlinePass()(model)
    except ValueError as error:
        raise RequestError(
            f"Its functions cannot be inlined. {summary(error)}", "Export it again."
        ) from error
    # An argument that a call leaves out becomes an empty last input, on which onnxruntime's fusions crash.
    for node in model.graph.all_nodes():
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)


def as_it_runs(model: ir.Model) -> ir.Model:
    """Return a copy with its functions inlined as onnxruntime would, or the model itself if it has none."""
    if not model.functions:
        return model
    copy = model.clone()
    for name in KERNELS:
        copy.functions.pop(name, None)
    inline_functions(copy)
    return copy
