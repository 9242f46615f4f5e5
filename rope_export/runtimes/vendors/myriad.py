"""OpenVINO 2022.2's compiler for Myriad X, through the C API of the copy inside onnxruntime-openvino."""

import ctypes
import os

from rope_export.core.errors import RunError
from rope_export.runtimes.session import Content, Session, Setup, as_file


class _Setting(ctypes.Structure):
    """The C API's ie_config_t: one entry of a linked list of settings."""

    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_char_p), ("next", ctypes.c_void_p))


class MyriadSession(Session):
    """Compiles a graph, and cannot run it."""

    def __init__(self, content: Content, setup: Setup) -> None:
        assert setup.folder is not None
        folder = setup.folder / "onnxruntime" / "capi"
        # The plugin links to libusb even where there is no device.
        ctypes.CDLL(str(setup.folder / "libusb_package" / "libusb-1.0.so"))
        api = ctypes.CDLL(str(folder / "libopenvino_c.so"))
        core, network, compiled = (ctypes.c_void_p() for _ in range(3))
        no_device = _Setting(b"MYRIAD_ENABLE_MX_BOOT", b"NO", None)
        try:
            status = api.ie_core_create(os.fsencode(folder / "plugins.xml"), ctypes.byref(core))
            if status:
                raise RunError(f"OpenVINO does not start (status {status}).")

            with as_file(content) as path:
                status = api.ie_core_read_network(core, os.fsencode(path), None, ctypes.byref(network))
                if status:
                    raise RunError(f"OpenVINO 2022.2 cannot read the graph (status {status}).")

            status = api.ie_core_load_network(
                core, network, b"MYRIAD", ctypes.byref(no_device), ctypes.byref(compiled)
            )
            if status:
                raise RunError(
                    f"Myriad X's compiler refuses the graph (status {status}), and gives no reason. "
                    "On int32 it takes only Add, Sub, Mul, Div, Equal, Where and Gather."
                )
        finally:
            api.ie_exec_network_free(ctypes.byref(compiled))
            api.ie_network_free(ctypes.byref(network))
            api.ie_core_free(ctypes.byref(core))
