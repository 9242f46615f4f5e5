"""OpenVINO 2022.2's compiler for Myriad X, through the C API of the copy inside onnxruntime-openvino."""

import ctypes
import os

from rope_export.core.errors import RunError
from rope_export.runtimes.session import Content, Session, Setup, as_file


class _Setting(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_char_p), ("next", ctypes.c_void_p))


class MyriadSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        assert setup.folder is not None
        folder = setup.folder / "onnxruntime" / "capi"
        # The plugin links to libusb even where there is no device.
        ctypes.CDLL(str(setup.folder / "libusb_package" / "libusb-1.0.so"))
        api = ctypes.CDLL(str(folder / "libopenvino_c.so"))
        core, network, compiled = (ctypes.c_void_p() for _ in range(3))
        no_device = _Setting(b"MYRIAD_ENABLE_MX_BOOT", b"NO", None)
        try:
            if status := api.ie_core_create(os.fsencode(folder / "plugins.xml"), ctypes.byref(core)):
                raise RunError(f"OpenVINO does not start (status {status}).")
            with as_file(content) as path:
                if status := api.ie_core_read_network(core, os.fsencode(path), None, ctypes.byref(network)):
                    raise RunError(f"OpenVINO 2022.2 cannot read the graph (status {status}).")
            if status := api.ie_core_load_network(
                core, network, b"MYRIAD", ctypes.byref(no_device), ctypes.byref(compiled)
            ):
                raise RunError(
                    f"Myriad X's compiler refuses the graph (status {status}), and gives no reason. "
                    "On int32 it "
                    "takes only Add, Sub, Mul, Div, Equal, Where and Gather."
                )
        finally:
            api.ie_exec_network_free(ctypes.byref(compiled))
            api.ie_network_free(ctypes.byref(network))
            api.ie_core_free(ctypes.byref(core))
