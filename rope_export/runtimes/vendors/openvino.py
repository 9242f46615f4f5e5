"""OpenVINO on the CPU. This runs in a worker process of its own."""

import sys

import numpy as np

from rope_export.core.dtypes import BF16, Arrays
from rope_export.core.errors import RunError, summary
from rope_export.runtimes.session import Content, Session, Setup


class OpenVinoSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        # Importing openvino sends a usage event if this package can be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        core = openvino.Core()
        try:
            # Left alone, it computes fp32 graphs in bf16 or fp16 on processors that have those.
            self._model = core.compile_model(
                core.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
            )
        except RuntimeError as error:
            raise RunError(summary(error)) from error

    def run(self, feeds: Arrays) -> Arrays:
        from openvino import Tensor, Type

        # bf16 goes in and comes out as the same bits under another type.
        tensors = dict(feeds)
        for name, array in feeds.items():
            if array.dtype == BF16.numpy:
                tensors[name] = Tensor(array.view(np.float16), array.shape, Type.bf16)

        try:
            results = self._model.create_infer_request().infer(tensors)
        except RuntimeError as error:
            raise RunError(summary(error)) from error

        outputs = {}
        for port, array in results.items():
            is_bf16 = port.get_element_type() == Type.bf16
            for name in port.get_names():
                outputs[name] = array.view(BF16.numpy) if is_bf16 else array
        return outputs
