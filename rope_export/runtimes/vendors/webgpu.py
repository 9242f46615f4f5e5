"""onnxruntime's WebGPU provider, on this machine's GPU or on a driver that computes on the CPU."""

import os
from functools import cache
from typing import Any

import onnxruntime as ort

from rope_export.core.errors import RequestError, RunError
from rope_export.runtimes.ort import CPU, CpuSession, session_options, without_shape_arithmetic
from rope_export.runtimes.session import Content, Setup

NO_DRIVER = (
    "On Linux it needs Vulkan's loader and a driver. Without a GPU, install Mesa's: Debian's "
    "mesa-vulkan-drivers, or conda-forge's mesa-lavapipe and libvulkan-loader. "
    "To do without it, pass --provider cpu."
)


@cache
def _devices() -> list[Any]:
    import onnxruntime_ep_webgpu as plugin

    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


class WebGpuSession(CpuSession):
    def __init__(self, content: Content, setup: Setup) -> None:
        if not _devices():
            raise RequestError("WebGPU offers no device on this machine.", NO_DRIVER)
        options = session_options()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(_devices(), {})
        try:
            self._load(content, options, None)
        except RunError as error:
            if "WebGpuContext::Initialize" in str(error):
                raise RequestError("WebGPU finds no adapter on this machine.", NO_DRIVER) from error
            raise
        parts = self._session.get_provider_graph_assignment_info()
        nodes = [node for part in parts if part.ep_name == CPU for node in part.get_nodes()]
        names = without_shape_arithmetic([node.name for node in nodes], content)
        self.left_on_cpu = [f"{node.name} ({node.op_type})" for node in nodes if node.name in names]
