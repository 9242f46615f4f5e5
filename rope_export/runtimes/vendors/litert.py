"""LiteRT, which runs the graph as onnx2tf has converted it."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError, summary
from rope_export.runtimes.session import (
    MAX_MESSAGE_LENGTH,
    Content,
    Session,
    Setup,
    as_declared,
    as_file,
    interface,
)


class LiteRtSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        import onnx2tf
        from ai_edge_litert.interpreter import Interpreter

        with as_file(content) as path, tempfile.TemporaryDirectory() as folder:
            self._inputs, self._outputs = interface(path)
            # onnx2tf writes over the file that it is given.
            copy = Path(folder, "model.onnx")
            onnx.save(onnx.load(path), copy)
            try:
                onnx2tf.convert(
                    str(copy),
                    output_folder_path=folder,
                    # Otherwise it moves an input's second axis to the end.
                    keep_shape_absolutely_input_names=self._inputs,
                    not_use_onnxsim=True,
                    non_verbose=True,
                )
                converted = Path(folder, "model_float32.tflite").read_bytes()
                self._interpreter = Interpreter(model_content=converted)
            except (Exception, SystemExit) as error:  # onnx2tf raises many kinds, or exits.
                raise RunError(f"onnx2tf: {summary(error)[:MAX_MESSAGE_LENGTH]}") from error

    def run(self, feeds: Arrays) -> Arrays:
        interpreter = self._interpreter
        try:
            # onnx2tf keeps the order of the inputs and of the outputs, and may change their names.
            slots = list(zip(self._inputs, interpreter.get_input_details(), strict=True))
            for name, slot in slots:
                interpreter.resize_tensor_input(slot["index"], feeds[name].shape)
            interpreter.allocate_tensors()
            for name, slot in slots:
                interpreter.set_tensor(slot["index"], feeds[name].astype(slot["dtype"]))
            interpreter.invoke()
            results = [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]
        except (RuntimeError, ValueError) as error:
            raise RunError(summary(error)[:MAX_MESSAGE_LENGTH]) from error
        return as_declared(self._outputs, list(map(_with_channels_first, results, self._outputs)))


def _with_channels_first(result: np.ndarray, info: onnx.ValueInfoProto) -> np.ndarray:
    """Undo onnx2tf's move of a feature map's channels to the last axis, where the shape shows it."""
    declared = tuple(dim.dim_value for dim in info.type.tensor_type.shape.dim)
    if result.ndim == 4 and result.shape != declared and np.moveaxis(result, -1, 1).shape == declared:
        return np.moveaxis(result, -1, 1)
    return result
