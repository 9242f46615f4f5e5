"""The providers, and opening a session on one. A vendor's runtime gets a process of its own."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx.parser
import onnxruntime

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import CrashError, RequestError, RunError, choose, missing_extra
from rope_export.core.workers import Worker, WorkerLostError
from rope_export.runtimes.intel import OpenVinoSession
from rope_export.runtimes.ort import CUDA, CpuSession, CudaSession, QnnSession
from rope_export.runtimes.session import Content, Session


@dataclass(frozen=True)
class Provider:
    name: str
    load: Callable[[Content], Session]
    isolated: bool = True
    static: bool = False
    fp16_only: bool = False
    dtypes: tuple[str, ...] = ("fp32", "fp16", "bf16")
    # For one load or one run.
    timeout_seconds: float = 600

    @contextmanager
    def open(self, content: Content) -> Iterator[Session]:
        if not self.isolated:
            yield self.load(content)
            return
        with Worker() as worker:
            yield _RemoteSession(worker, self, content)


PROVIDERS = {
    provider.name: provider
    for provider in (
        Provider("cpu", CpuSession, isolated=False),
        Provider("cuda", CudaSession),
        Provider("qnn", QnnSession, static=True, fp16_only=True, dtypes=("fp32", "fp16")),
        Provider("openvino", OpenVinoSession),
    )
}
EXTRAS = {"qnn": "onnxruntime_qnn", "openvino": "openvino"}


def available_provider(name: str) -> Provider:
    """The provider, or an error if it is missing: never the CPU in its place."""
    provider = PROVIDERS[choose("provider", name, PROVIDERS)]
    package = EXTRAS.get(provider.name)
    if package and importlib.util.find_spec(package) is None:
        raise missing_extra(f"--provider {provider.name}", package.replace("_", "-"), provider.name)
    if provider.name == "cuda":
        _require_cuda(provider)
    return provider


def _require_cuda(provider: Provider) -> None:
    if CUDA not in onnxruntime.get_available_providers():
        raise RequestError(
            "--provider cuda is not available: this onnxruntime has no CUDA provider.",
            "Run `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu`: they share an import name.",
        )
    probe = '<ir_version: 8, opset_import: ["": 18]> probe (float[1] x) => (float[1] y) { y = Neg(x) }'
    try:
        with provider.open(onnx.parser.parse_model(probe).SerializeToString()):
            pass
    except RunError as error:
        raise RequestError(
            f"--provider cuda is not available: {error}", "Check the GPU's driver, CUDA and cuDNN."
        ) from error


_worker_state: dict[str, Session] = {}


def _load_in_worker(provider: Provider, content: Content) -> None:
    _worker_state["session"] = provider.load(content)


def _run_in_worker(feeds: Arrays) -> Arrays:
    return _worker_state["session"].run(feeds)


class _RemoteSession:
    def __init__(self, worker: Worker, provider: Provider, content: Content) -> None:
        self._worker, self._provider = worker, provider
        with self._reporting_crashes():
            worker.call(_load_in_worker, provider, content, timeout=provider.timeout_seconds)

    def run(self, feeds: Arrays) -> Arrays:
        with self._reporting_crashes():
            return self._worker.call(_run_in_worker, feeds, timeout=self._provider.timeout_seconds)

    @contextmanager
    def _reporting_crashes(self) -> Iterator[None]:
        try:
            yield
        except WorkerLostError as error:
            raise CrashError(f"The {self._provider.name} runtime was lost. {error}") from error
