"""The providers, one entry each, and opening a session on one.

A provider is anything that runs or compiles a graph: onnxruntime, an emulation of fp16, or a vendor's tool.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, RunError, choose
from rope_export.runtimes.fp16_emulation import Fp16Device, TrueFp16
from rope_export.runtimes.ort import CUDA, CpuSession, CudaSession, QnnSession
from rope_export.runtimes.remote import Loader, RemoteSession
from rope_export.runtimes.session import Content, Session, Setup
from rope_export.runtimes.vendors.litert import LiteRtSession
from rope_export.runtimes.vendors.myriad import MyriadSession
from rope_export.runtimes.vendors.ncnn import NcnnSession
from rope_export.runtimes.vendors.openvino import OpenVinoSession
from rope_export.runtimes.vendors.packages import Package
from rope_export.runtimes.vendors.rknn import RknnSession
from rope_export.runtimes.vendors.tensorrt import TensorRtSession
from rope_export.runtimes.vendors.tract import TractSession
from rope_export.runtimes.vendors.webgpu import WebGpuSession

NO_BF16 = ("fp32", "fp16")
RKNN_NEEDS = (
    "numpy==1.26.4", "onnx==1.18.0", "protobuf==4.25.4", "setuptools==80.10.2", "scipy==1.15.3",
    "tqdm==4.70.2", "opencv-python-headless==4.11.0.86", "ruamel.yaml==0.19.1", "fast-histogram==0.14",
    "ml_dtypes==0.5.3", "onnxruntime==1.32.0",
)  # fmt: skip
CUDA_REMEDY = (
    "Run `pip uninstall onnxruntime onnxruntime-gpu`, since they share their files, and then "
    "`pip install 'onnxruntime-gpu[cuda,cudnn]'`. From 1.27 on, it needs a driver for CUDA 13."
)
# cuDNN loads only when such operators first run.
CUDA_PROBE = """<ir_version: 8, opset_import: ["": 18]>
probe (float[1, 1, 4, 4] x) => (float y) { c = Conv(x, x) s = Add(c, x) y = ReduceMax<keepdims = 0>(s) }"""


@dataclass(frozen=True)
class Provider:
    name: str
    load: Loader
    # A vendor's tool, with the version that `install` brings.
    tool: str = ""
    package: Package | None = None
    # The chip to compile for, if it takes one. Each entry gives its default.
    chip: str = ""
    # Whether it runs in a worker process.
    isolated: bool = True
    # Whether it takes only fixed shapes.
    static: bool = False
    # Whether it computes every float in fp16, whatever the file says.
    fp16_only: bool = False
    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16")
    # One that only compiles takes its numbers from a stand-in, if it is to give any.
    compiles_only: bool = False
    stand_in: "Provider | None" = None
    # Whether it needs example inputs, to learn the range of the shapes.
    needs_examples: bool = False
    # Whether it aborts its process where another would report an error.
    aborts: bool = False
    # The limit for one load or one run.
    timeout_seconds: float = 600

    @property
    def is_installed(self) -> bool:
        return self.package is None or self.package.is_installed

    @contextmanager
    def open(self, content: Content, examples: Sequence[Arrays] = ()) -> Iterator[Session]:
        """Load a graph, and yield its session.

        Args:
            content: The model's bytes or path.
            examples: Inputs at a small size and at a larger one, if the provider `needs_examples`.

        Raises:
            RunError: The provider refuses the graph, or crashes.
        """
        folder = self.package.folder if self.package and self.package.folder.is_dir() else None
        setup = Setup(self.chip, folder, examples)
        if not self.isolated:
            yield self.load(content, setup)
            return
        session = RemoteSession(self.name, self.load, content, setup, self.timeout_seconds, self.aborts)
        is_sound = False
        try:
            session.load()
            yield session
            is_sound = True
        except RunError:  # The tool has answered, so its worker can take the next graph.
            is_sound = True
            raise
        finally:
            session.close(is_sound)


def _rknn(name: str, version: str) -> Provider:
    package = Package("Rockchip's own, proprietary", ((f"rknn-toolkit2=={version}", *RKNN_NEEDS),))
    tool = f"RKNN-Toolkit2 {version}"
    return Provider(
        name, RknnSession, tool, package, chip="rk3588", static=True, fp16_only=True, dtypes=NO_BF16
    )


CPU = Provider("cpu", lambda content, _: CpuSession(content), isolated=False)
# This rounds every float to fp16, as an NPU does.
FP16_DEVICE = Provider(
    "fp16-device", lambda content, _: Fp16Device(content), isolated=False, fp16_only=True, dtypes=NO_BF16
)
# This rounds the floats that the file has in fp16, which the CPU computes in fp32.
TRUE_FP16 = Provider("true-fp16", lambda content, _: TrueFp16(content), isolated=False)
PROVIDERS = {
    provider.name: provider
    for provider in (
        CPU,
        Provider("cuda", CudaSession),
        Provider(
            "qnn",
            QnnSession,
            "onnxruntime-qnn 2.7.0",
            Package(
                "MIT, with Qualcomm's proprietary libraries",
                (("onnxruntime-qnn==2.7.0",),),
                "onnxruntime_qnn",
            ),
            chip="sm8550",
            static=True,
            fp16_only=True,
            dtypes=NO_BF16,
        ),
        Provider(
            "openvino",
            OpenVinoSession,
            "OpenVINO 2026.5.1",
            Package("Apache-2.0", (("openvino==2026.5.1",),), "openvino"),
        ),
        _rknn("rknn", "2.5.0"),
        _rknn("rknn-2.3.2", "2.3.2"),
        Provider(
            "myriad",
            MyriadSession,
            "OpenVINO 2022.2 for Myriad X",
            Package(
                "MIT and Apache-2.0, with Intel's firmware, and libusb under LGPL-2.1",
                # Only its native libraries are used, so any Python will do.
                (("onnxruntime-openvino==1.13.1", "--python-version", "3.9"), ("libusb-package==1.0.30.1",)),
            ),
            static=True,
            fp16_only=True,
            dtypes=NO_BF16,
            compiles_only=True,
            stand_in=FP16_DEVICE,
        ),
        Provider(
            "tensorrt",
            TensorRtSession,
            "TensorRT-RTX 1.7.1",
            Package(
                "NVIDIA's own, proprietary",
                (("tensorrt-rtx-cu13-bindings==1.7.1.116", "tensorrt-rtx-cu13-libs==1.7.1.116"),),
            ),
            chip="sm89",
            compiles_only=True,
            stand_in=CPU,
            needs_examples=True,
        ),
        Provider(
            "tract",
            TractSession,
            "tract 0.23.9",
            Package("Apache-2.0 or MIT", (("tract==0.23.9",),), "tract"),
            dtypes=NO_BF16,
            aborts=True,
        ),
        Provider(
            "litert",
            LiteRtSession,
            "LiteRT 2.1.2 through onnx2tf 2.6.9",
            Package(
                "Apache-2.0 and MIT",
                (
                    ("ai-edge-litert==2.1.2", "sne4onnx==2.0.1", "sng4onnx==2.0.1", "tqdm==4.70.2"),
                    # It asks for Python 3.12, and uses nothing that 3.11 lacks.
                    ("onnx2tf==2.6.9", "--ignore-requires-python"),
                ),
            ),
            dtypes=("fp32",),
        ),
        Provider(
            "ncnn",
            NcnnSession,
            "ncnn 20261020 through pnnx",
            Package("BSD-3-Clause", (("ncnn==1.0.20261020", "pnnx==20261020"),)),
            static=True,
            dtypes=("fp32",),
        ),
        Provider(
            "webgpu",
            WebGpuSession,
            "onnxruntime-ep-webgpu 0.5.0",
            Package("MIT", (("onnxruntime-ep-webgpu==0.5.0",),), "onnxruntime_ep_webgpu"),
            dtypes=NO_BF16,
        ),
    )
}


def available_provider(name: str) -> Provider:
    """Return the named provider. Raise RequestError if it is missing: the CPU never takes its place."""
    provider = PROVIDERS[choose("provider", name, PROVIDERS)]
    if not provider.is_installed:
        raise RequestError(
            f"--provider {provider.name} needs {provider.tool}, which is not installed.",
            f"Run `rope-export install {provider.name}`.",
        )
    if provider.name == "cuda":
        _require_cuda(provider)
    return provider


def on_chip(providers: Sequence[Provider], chip: str | None) -> list[Provider]:
    """Set `chip` on each of the providers that takes one. Raise RequestError if none does."""
    if chip is not None and not any(provider.chip for provider in providers):
        names = ", ".join(name for name, provider in PROVIDERS.items() if provider.chip)
        raise RequestError("--chip is for a vendor's tool that takes one.", f"Those are {names}.")
    return [
        replace(provider, chip=chip.strip().lower()) if chip and provider.chip else provider
        for provider in providers
    ]


def _require_cuda(provider: Provider) -> None:
    if CUDA not in onnxruntime.get_available_providers():
        raise RequestError(
            "--provider cuda is not available: this onnxruntime has no CUDA provider.", CUDA_REMEDY
        )
    try:
        with provider.open(onnx.parser.parse_model(CUDA_PROBE).SerializeToString()) as session:
            session.run({"x": np.ones((1, 1, 4, 4), np.float32)})
    except RunError as error:
        raise RequestError(f"--provider cuda is not available: {error}", CUDA_REMEDY) from error


@dataclass(frozen=True)
class Devices:
    """Where a file is run."""

    provider: Provider
    # The emulations of fp16, and the vendors' tools.
    further: Sequence[Provider]
    # A folder for edited copies of the file.
    scratch: Path
