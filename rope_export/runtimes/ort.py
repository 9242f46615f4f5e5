"""onnxruntime on the CPU, on CUDA, and on Qualcomm's NPU emulator."""

import ctypes
import json
import re
import tempfile
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import CrashError, FallbackError, RequestError, RunError, choose, summary
from rope_export.onnx_files.dataflow import downstream
from rope_export.onnx_files.nodes import all_nodes, operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.runtimes.session import Content, Session, Setup, as_file

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
QNN = "QNNExecutionProvider"
# The log severity at which onnxruntime reports only fatal errors.
FATAL_ONLY = 4
# The time limits for a run of a graph with a Loop. The first run is at the smallest size.
FIRST_LOOP_SECONDS = 30
LATER_LOOP_SECONDS = 600
MAX_NODES_NAMED = 20
# These make a tensor out of a shape.
TENSOR_MAKERS = ("Range", "ConstantOfShape", "Expand", "Tile")
OLD_CUDA_HINT = " onnxruntime-gpu 1.24 to 1.26 have no Sin and Cos at opset 23, and 1.32 has."
# QNN's number for each chip, and the version of its Hexagon processor.
QUALCOMM_CHIPS = {
    "sm8450": (36, 69),
    "sm8550": (43, 73),
    "sm8650": (57, 75),
    "sm8750": (69, 79),
    "sm8850": (87, 81),
    "qcs9100": (77, 73),
}


def session_options(folder: Path | None = None) -> ort.SessionOptions:
    """Return the options of every session. `folder` holds the external data of a model given as bytes."""
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    # The arena keeps the peak of every size that was run; spinning starves the other processes.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return options


def has_cpu_kernel(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _cpu_kernels()


@cache
def _cpu_kernels() -> frozenset[tuple[str, str]]:
    return frozenset(
        (kernel.domain, kernel.op_name) for kernel in get_all_opkernel_def() if kernel.provider == CPU
    )


class CpuSession(Session):
    # The time limit of the next run. Only a graph with a Loop has one.
    _seconds: float | None = None
    _was_stopped = False

    def __init__(self, content: Content, folder: Path | None = None) -> None:
        self._load(content, session_options(folder), [CPU])

    def _load(self, content: Content, options: ort.SessionOptions, providers: list[Any] | None) -> None:
        try:
            self._session = ort.InferenceSession(content, options, providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise RunError(summary(error)) from error

    def limit_loops(self, model: ir.Model) -> None:
        has_loop = any(operator(node) == "Loop" for node in all_nodes(model))
        self._seconds = FIRST_LOOP_SECONDS if has_loop else None

    def run(self, feeds: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        options = ort.RunOptions()
        options.log_severity_level = FATAL_ONLY
        options.terminate = self._was_stopped

        def terminate() -> None:
            options.terminate = True

        timer = threading.Timer(self._seconds or 0, terminate)
        try:
            if self._seconds:
                timer.start()
            inputs = {name: _wrap(array) for name, array in feeds.items()}
            values = self._session.run_with_ort_values(names, inputs, options)
            outputs = {name: _unwrap(value) for name, value in zip(names, values, strict=True)}
        except Exception as error:
            if options.terminate:
                self._was_stopped = True
                raise CrashError(f"A Loop was stopped after {self._seconds} s.") from error
            raise RunError(summary(error)) from error
        finally:
            timer.cancel()

        if self._seconds:
            self._seconds = LATER_LOOP_SECONDS
        # An output that is an input points into the feed's memory, and does not keep it alive.
        return {name: feeds[name].copy() if name in feeds else array for name, array in outputs.items()}


class FrugalSession(CpuSession):
    """Runs the graph as written, reading its weights from `folder` in place."""

    def __init__(self, content: Content, folder: Path | None = None) -> None:
        options = session_options(folder)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        # Buffers are shared by their declared shapes, some of which onnxruntime-genai gets wrong.
        options.enable_mem_reuse = False
        self._load(content, options, [CPU])


def _wrap(array: np.ndarray) -> ort.OrtValue:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.require(array, requirements="C"), element_type)


def _unwrap(value: ort.OrtValue) -> np.ndarray:
    """Return an output as an array. One in bf16, which numpy itself lacks, is copied from its bytes."""
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy()
    content = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    return np.frombuffer(content, dtype).reshape(value.shape())


class CudaSession(CpuSession):
    """Runs on the GPU, and raises FallbackError if the first run's profile shows float work on the CPU."""

    def __init__(self, content: Content, setup: Setup) -> None:
        self._content = content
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
            self._confirm_placement()
        return outputs

    def _confirm_placement(self) -> None:
        with self._folder:
            events = json.loads(Path(self._session.end_profiling()).read_text("utf-8"))
        self._placement_confirmed = True

        on_cpu = without_shape_arithmetic(float_nodes_off(CUDA, events), self._content)
        if on_cpu:
            has_sin_or_cos = any(re.search("sin|cos", name, re.IGNORECASE) for name in on_cpu)
            hint = OLD_CUDA_HINT if has_sin_or_cos else ""
            raise FallbackError(f"These nodes ran on the CPU: {', '.join(on_cpu)}.{hint}")


def float_nodes_off(provider: str, profile: Iterable[Mapping[str, Any]]) -> list[str]:
    """Name the nodes with float results that a profile shows on another provider.

    Integer nodes do not count: onnxruntime keeps shape arithmetic on the CPU by design.
    """
    names = []
    for event in profile:
        details = event.get("args", {})
        if details.get("provider", provider) == provider:
            continue
        output_types = (type_name for output in details["output_type_shape"] for type_name in output)
        if any("float" in type_name for type_name in output_types):
            names.append(event["name"].removesuffix("_kernel_time"))
    return names


def without_shape_arithmetic(names: list[str], content: Content) -> list[str]:
    """Drop the names of the nodes that only compute with shapes.

    onnxruntime keeps that work on the CPU by design, in floats too, until a node makes a tensor of it.
    """
    if not names:
        return []
    with as_file(content) as path:
        graph = ir.load(path, "protobuf").graph

    fed = [value for value in graph.inputs if not value.is_initializer()]
    made = [node.outputs[0] for node in graph.all_nodes() if operator(node) in TENSOR_MAKERS]
    tensors = downstream(graph, fed + made)
    on_shapes = {node.name for node in graph.all_nodes() if tensors.isdisjoint(node.outputs)}
    return [name for name in names if name not in on_shapes]


@cache
def _qnn_devices() -> list[Any]:
    import onnxruntime_qnn

    ort.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == QNN]
    if not devices:
        raise RequestError("onnxruntime-qnn offers no device on this machine.", "Use x86-64 Linux.")
    return devices


class QnnSession(CpuSession):
    """Runs on Qualcomm's NPU emulator, and raises FallbackError if any node would be left to the CPU."""

    def __init__(self, content: Content, setup: Setup) -> None:
        import onnxruntime_qnn

        options = session_options()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        model, hexagon = map(str, QUALCOMM_CHIPS[choose("chip", setup.chip, QUALCOMM_CHIPS)])
        device = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "htp_arch": hexagon, "soc_model": model}
        options.add_provider_for_devices(_qnn_devices(), device)
        try:
            self._load(content, options, None)
        except RunError as error:
            if "assigned to the default CPU EP" not in str(error):
                raise
            raise FallbackError(
                f"QNN leaves these nodes to the CPU: {self._nodes_on_cpu(content, device)}."
            ) from error

    def _nodes_on_cpu(self, content: Content, device: dict[str, str]) -> str:
        """Load once more with the fallback on, only to learn the nodes' names."""
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(_qnn_devices(), device)
        self._load(content, options, None)
        parts = self._session.get_provider_graph_assignment_info()
        nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
        return ", ".join(f"{node.name} ({node.op_type})" for node in nodes[:MAX_NODES_NAMED])


def open_session(file: OnnxFile, kind: type[CpuSession] = FrugalSession) -> Session:
    """Load a file's graph as it is now, which need not have been written. Raises RunError."""
    session = kind(ir.to_proto(file.model).SerializeToString(), file.folder)
    session.limit_loops(file.model)
    return session
