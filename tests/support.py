import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from rope_export import load
from rope_export.core.dtypes import parse_dtype
from rope_export.core.position_range import PositionRange
from rope_export.core.targets import parse_target
from rope_export.graphs.build import build
from rope_export.graphs.plan import Plan
from rope_export.jobs.rope_graph import GraphJob
from rope_export.request.gate import Gate
from rope_export.runtimes.providers import PROVIDERS

ROOT = Path(__file__).parent.parent
VECTORS = sorted((ROOT / "tests" / "vectors").glob("*.toml"))
CONFIGS = ROOT.parent / "shared" / "configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the folder of real configs is absent")
needs = pytest.mark.needs

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "vocab_size": 101,
    "max_position_embeddings": 512,
    "rope_theta": 10000,
}


def plan_of(source, target="portable", kind="apply", dtype="fp32", fixed=None, max_position=None):
    variant = load(source)[0] if isinstance(source, str | Path) else source
    last = PositionRange.to_build(variant.rope, parse_target(target), max_position).last
    return Plan(variant, parse_target(target), kind, parse_dtype(dtype), last, fixed)


@cache
def graph_of(source, *args, **kwargs):
    return build(plan_of(source, *args, **kwargs))


def verified(plan, content, provider="cpu", sizes=(), vendors=()):
    provider = PROVIDERS[provider] if isinstance(provider, str) else provider
    gate = Gate(plan.target, provider, None, [], vendors=tuple(PROVIDERS[name] for name in vendors))
    return GraphJob(plan, gate, tuple(sizes)).verify_bytes(content)


def run(content, **feeds):
    """With onnxruntime itself, not through the product's sessions."""
    content = content if isinstance(content, bytes) else str(content)
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, feeds)


def declared_shapes(file):
    """Each input's shape, with None for a dynamic axis."""
    inputs = onnx.load(file).graph.input
    return {each.name: [dim.dim_value or None for dim in each.type.tensor_type.shape.dim] for each in inputs}


def run_as_declared(file, **values):
    """Like `run`, with those of the values that the file takes, in its types. bf16 comes back as fp32."""
    model = onnx.load(file)
    graph = model.graph
    for index, value in enumerate([*graph.input, *graph.output]):
        # onnxruntime takes no bf16 from numpy, so a Cast goes between.
        if value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16:
            inner = value.name
            value.name = f"{inner}:fp32"
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            if index < len(graph.input):
                values[value.name] = values[inner]
                cast = onnx.helper.make_node("Cast", [value.name], [inner], to=onnx.TensorProto.BFLOAT16)
                graph.node.insert(0, cast)
            else:
                cast = onnx.helper.make_node("Cast", [inner], [value.name], to=onnx.TensorProto.FLOAT)
                graph.node.append(cast)
    feeds = {}
    for each in graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        feeds[each.name] = np.asarray(values[each.name]).astype(dtype)
    return run(model.SerializeToString(), **feeds)


def operators(content):
    model = onnx.load_from_string(content) if isinstance(content, bytes) else onnx.load(content)
    return [node.op_type for node in model.graph.node]


def codes_of(report):
    return {found.code for found in report.findings if found.severity == "error"}


def vector_cases(spec):
    arrays = np.load(spec.with_suffix(".npz"))
    for case in sorted({key.split("/")[0] for key in arrays}):
        yield {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{case}/")}


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def cli(*arguments, cwd=None, env=None):
    command = [sys.executable, "-P", "-m", "rope_export", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, stdin=subprocess.DEVNULL)


def parse_graph(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} {text}")


def without(package, *arguments):
    code = f"import sys; sys.modules[{package!r}] = None; from rope_export.cli.main import main; main()"
    return subprocess.run(
        [sys.executable, "-P", "-c", code, *map(str, arguments)], capture_output=True, text=True
    )


def finding_of(report, code):
    return next(found for found in report.findings if found.code == code)


def edited(path, nodes, outputs=(), initializers=(), rename=None):
    """The file with more nodes. `rename` frees the name of an output, so that those nodes can write it."""
    model = onnx.load(path)
    if rename:
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["before" if name == rename else name for name in names]
    added = parse_graph(f"g () => ({', '.join(outputs)}) {{ {nodes} }}").graph
    model.graph.node.extend(added.node)
    model.graph.output.extend(added.output)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers)
    onnx.save(model, path.with_stem("edited"))
    return path.with_stem("edited")


def tool_runs(report):
    return {(each.provider, each.status) for each in report.tools}


def beside_stages(printed):
    return [line for line in printed.splitlines() if not re.match(r"\[ *\d+ s\] ", line)]


class Samples:
    """Calibration data, as onnxruntime's quantizers read it."""

    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)
