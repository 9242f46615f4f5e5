"""How the rules scale: time against the number of nodes, and memory with 3 GB of external data.

python scripts/bench_rules.py
"""

import gc
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from rope_export.core.targets import parse_target
from rope_export.onnx_files.reading import read_model
from rope_export.rules.all_rules import rule_findings

WIDTH = 2**14


def chain(path: Path, nodes: int, weights: int = 0) -> Path:
    """Every hundredth node is one that the target lacks, so that findings are made too."""
    steps = [
        helper.make_node("Sinh" if n % 100 == 0 else "Relu", [f"v{n}"], [f"v{n + 1}"])
        if n >= weights
        else helper.make_node("MatMul", [f"v{n}", f"w{n}"], [f"v{n + 1}"])
        for n in range(nodes)
    ]
    first, last = (helper.make_tensor_value_info(f"v{n}", TensorProto.FLOAT, [1, WIDTH]) for n in (0, nodes))
    graph = helper.make_graph(steps, "chain", [first], [last])
    size = 4 * WIDTH**2
    for n in range(weights):
        tensor = graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", "weights"), ("offset", n * size), ("length", size)):
            tensor.external_data.add(key=key, value=str(value))
    with path.with_name("weights").open("wb") as data:
        data.truncate(weights * size)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def seconds(path: Path) -> float:
    gc.collect()  # the graph of the run before
    start = time.perf_counter()
    findings = rule_findings(path, read_model(path), parse_target("qnn"))
    assert {found.code for found in findings} == {"target-operator"}
    return time.perf_counter() - start


with tempfile.TemporaryDirectory() as scratch:
    seconds(chain(Path(scratch, "heavy.onnx"), 200, weights=3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"With {3 * 4 * WIDTH**2 / 1e9:.1f} GB of external data, the rules took {peak / 1e6:.0f} MB.")
    files = [chain(Path(scratch, f"{nodes}.onnx"), nodes) for nodes in (5_000, 50_000)]
    small, large = map(
        statistics.median, zip(*([seconds(file) for file in files] for _ in range(7)), strict=True)
    )
    print(f"5,000 nodes {small:.2f} s, 50,000 nodes {large:.2f} s: a ratio of {large / small:.1f}")
