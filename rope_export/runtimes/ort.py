"""onnxruntime on the CPU, on CUDA, and on Qualcomm's NPU emulator."""

import ctypes
import json
import tempfile
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import FallbackError, RequestError, RunError, summary
from rope_export.runtimes.session import Content

CPU, CUDA, QNN = "CPUExecutionProvider", "CUDAExecutionProvider", "QNNExecutionProvider"
FATAL_ONLY = 4


def session_options(folder: Path | None = None) -> ort.SessionOptions:
    """`folder` holds the external data of a model that is given as bytes."""
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # The arena keeps the peak of every size that was run; spinning starves the other processes.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return options


class CpuSession:
    def __init__(self, content: Content, folder: Path | None = None) -> None:
        self._load(content, session_options(folder), [CPU])

    def _load(self, content: Content, options: ort.SessionOptions, providers: list[Any] | None) -> None:
        try:
            self._session = ort.InferenceSession(content, options, providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise RunError(summary(error)) from error

    def run(self, feeds: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        try:
            values = self._session.run_with_ort_values(names, {n: _wrap(a) for n, a in feeds.items()})
        except Exception as error:
            raise RunError(summary(error)) from error
        return {name: _unwrap(value) for name, value in zip(names, values, strict=True)}


class FrugalSession(CpuSession):
    """Runs the graph as written, reading its weights from `folder` in place."""

    def __init__(self, content: Content, folder: Path | None = None) -> None:
        options = session_options(folder)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        self._load(content, options, [CPU])


def _wrap(array: np.ndarray) -> ort.OrtValue:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.require(array, requirements="C"), element_type)


def _unwrap(value: ort.OrtValue) -> np.ndarray:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy()
    content = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    return np.frombuffer(content, dtype).reshape(value.shape())


class CudaSession(CpuSession):
    def __init__(self, content: Content) -> None:
        ort.preload_dlls()
        self._folder = tempfile.TemporaryDirectory()
        options = session_options()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(self._folder.name) / "profile")
        self._load(content, options, [(CUDA, {"use_tf32": "0"})])
        self._placement_confirmed = False
        if CUDA not in self._session.get_providers():
            raise FallbackError("onnxruntime could not start its CUDA provider.")

    def run(self, feeds: Arrays) -> Arrays:
        outputs = super().run(feeds)
        if not self._placement_confirmed:
            with self._folder:
                events = json.loads(Path(self._session.end_profiling()).read_text("utf-8"))
            self._placement_confirmed = True
            if strays := float_nodes_off(CUDA, events):
                raise FallbackError(f"These nodes ran on the CPU: {', '.join(strays)}.")
        return outputs


def float_nodes_off(provider: str, profile: Iterable[Mapping[str, Any]]) -> list[str]:
    """Integer nodes do not count: onnxruntime keeps shape arithmetic on the CPU by design."""
    return [
        event["name"].removesuffix("_kernel_time")
        for event in profile
        if event.get("args", {}).get("provider", provider) != provider
        and any("float" in name for output in event["args"]["output_type_shape"] for name in output)
    ]


@cache
def _qnn_devices() -> list[Any]:
    import onnxruntime_qnn

    ort.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == QNN]
    if not devices:
        raise RequestError("onnxruntime-qnn offers no device on this machine.", "Use x86-64 Linux.")
    return devices


class QnnSession(CpuSession):
    def __init__(self, content: Content) -> None:
        import onnxruntime_qnn

        options = session_options()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        # Hexagon v73, as in the Snapdragon 8 Gen 2.
        device = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "htp_arch": "73", "soc_model": "43"}
        options.add_provider_for_devices(_qnn_devices(), device)
        try:
            self._load(content, options, None)
        except RunError as error:
            if "assigned to the default CPU EP" not in str(error):
                raise
            raise FallbackError(
                f"QNN leaves these nodes to the CPU: {self._strays(content, device)}."
            ) from error

    def _strays(self, content: Content, device: dict[str, str]) -> str:
        """Load once more with the fallback on, only to learn the nodes' names."""
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(_qnn_devices(), device)
        self._load(content, options, None)
        parts = self._session.get_provider_graph_assignment_info()
        nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
        return ", ".join(f"{node.name} ({node.op_type})" for node in nodes[:20])
