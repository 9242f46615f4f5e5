"""ncnn, which runs the graph as pnnx has converted it."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError
from rope_export.runtimes.session import (
    MAX_MESSAGE_LENGTH,
    Content,
    Session,
    Setup,
    as_declared,
    as_file,
    interface,
)

NARROW_TYPES = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage")


class NcnnSession(Session):
    def __init__(self, content: Content, setup: Setup) -> None:
        import ncnn

        assert setup.folder is not None
        self._net = ncnn.Net()
        # On a PC ncnn would round to some of these, and so hide a small fault.
        for name in NARROW_TYPES:
            setattr(self._net.opt, f"use_{name}", False)

        with as_file(content) as path, tempfile.TemporaryDirectory() as folder:
            self._inputs, self._outputs = interface(path)
            # pnnx writes beside the file that it is given.
            copy = Path(folder, "model.onnx")
            onnx.save(onnx.load(path), copy)
            command = [str(setup.folder / "pnnx" / "pnnx"), copy.name, "fp16=0"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            layers = copy.with_suffix(".ncnn.param")
            if result.returncode or not layers.exists():
                last_line = result.stderr.strip().rpartition("\n")[2][:MAX_MESSAGE_LENGTH]
                raise RunError(f"pnnx did not convert the graph (status {result.returncode}). {last_line}")

            # The first two lines are a header. Each other starts with the type of a layer.
            self.layer_types = [line.split()[0] for line in layers.read_text("utf-8").splitlines()[2:]]
            # pnnx leaves what it cannot convert under PyTorch's name, and still reports success.
            if lacking := sorted({kind for kind in self.layer_types if "." in kind or "::" in kind}):
                raise RunError(f"ncnn has no layer for {', '.join(lacking)}.")
            self._batch_axes = _batch_axes(Path(folder, "model_ncnn.py").read_text("utf-8"))
            if len(self._batch_axes) != len(self._inputs) + len(self._outputs):
                raise RunError("pnnx did not keep each of the graph's inputs and outputs.")
            if self._net.load_param(str(layers)) or self._net.load_model(str(copy.with_suffix(".ncnn.bin"))):
                raise RunError("ncnn does not load what pnnx made of the graph.")

    def run(self, feeds: Arrays) -> Arrays:
        import ncnn

        results = []
        with self._net.create_extractor() as extractor:
            for index, name in enumerate(self._inputs):
                dtype = np.float32 if feeds[name].dtype.kind == "f" else np.int32
                array = np.ascontiguousarray(feeds[name], dtype)
                extractor.input(
                    f"in{index}", ncnn.Mat(array, batch_index=self._batch_axes[f"in{index}"]).clone()
                )
            for index, info in enumerate(self._outputs):
                status, result = extractor.extract(f"out{index}")
                if status:
                    raise RunError(f"ncnn did not compute {info.name} (status {status}).")
                results.append(result.numpy(batch_index=self._batch_axes[f"out{index}"]).copy())
        return as_declared(self._outputs, results)


def _batch_axes(example_script: str) -> dict[str, int]:
    """Return which axis pnnx has taken for the batch of each input and output. Only its example says so."""
    uses = re.findall(r"\b((?:in|out)\d+)\.numpy\(.*?batch_index=(\d+)", example_script)
    return {name: int(axis) for name, axis in uses}
