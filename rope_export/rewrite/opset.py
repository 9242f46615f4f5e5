"""Takes a model to a later opset."""

import onnx
import onnx_ir as ir

from rope_export.core.errors import UnsupportedError, summary
from rope_export.graphs.quiet import quiet_exporter


def raise_opset(model: ir.Model, opset: int) -> None:
    """Convert the model in place, and raise its IR version if the opset needs that.

    Raises:
        UnsupportedError: ONNX's converter cannot do it.
    """
    from onnxscript.version_converter import convert_version

    old = model.opset_imports[""]
    problem = ""
    try:
        with quiet_exporter():
            convert_version(model, opset, fallback=True)
    except Exception as error:  # The converter and its C fallback raise several kinds.
        problem = summary(error)
    if model.opset_imports[""] != opset or problem:
        raise UnsupportedError(
            f"ONNX's converter cannot take the file from opset {old} to {opset}. {problem}",
            "Export it at opset 18 or later.",
        )

    least_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, least_ir_version)
