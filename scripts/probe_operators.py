"""Which of ONNX's operators a vendor's tool accepts, beside the list of its target.

python scripts/probe_operators.py TARGET [PROVIDER]

Each operator is tried on onnx's own test cases, at the target's opset. It counts as accepted if the tool
builds
one of them. Inputs after the first are tried as constants, since compilers often need that.
RKNN builds nearly any operator, and leaves to the CPU what it does not know, so its list follows its
documents.
"""

import sys
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from rope_export.core.errors import RunError
from rope_export.core.targets import parse_target
from rope_export.runtimes.providers import available_provider

TRIES = 3
USUAL_TYPES = (np.float32, np.int64, np.int32, np.bool_, np.uint8, np.int8)


def graphs(opset: int) -> dict[str, list[tuple[bytes, dict[str, np.ndarray]]]]:
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        model = case.model
        (inputs, _) = case.data_sets[0]
        [node, *others] = model.graph.node
        graph = model.graph
        if others or node.domain or not inputs or not all(_is_usual(each) for each in inputs):
            continue
        graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array), info.name)
            for info, array in zip(graph.input[1:], inputs[1:], strict=True)
        )
        del graph.input[1:]
        model.opset_import[0].version = opset
        model.ir_version = 8
        try:
            onnx.checker.check_model(model, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            continue
        found[node.op_type].append((model.SerializeToString(), {graph.input[0].name: np.asarray(inputs[0])}))
    # Compilers for NPUs are at home with floats on four axes.
    for own in found.values():
        own.sort(key=lambda each: [(x.dtype != np.float32, abs(x.ndim - 4)) for x in each[1].values()])
    return found


def _is_usual(array: object) -> bool:
    return isinstance(array, np.ndarray | np.generic) and array.dtype in USUAL_TYPES and array.size > 0


def _has_float_ends(content: bytes) -> bool:
    graph = onnx.load_from_string(content).graph
    return all(
        each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for each in (*graph.input, *graph.output)
    )


def main(name: str, provider_name: str | None = None) -> None:
    target = parse_target(name)
    provider = available_provider(provider_name or target.providers[0])

    def builds(content: bytes, feeds: dict[str, np.ndarray]) -> bool:
        try:
            with provider.open(content, [feeds, feeds] if provider.needs_examples else ()):
                return True
        except RunError:
            return False

    cases = graphs(target.max_opset or target.opset)
    accepted = {operator for operator, own in cases.items() if any(builds(*each) for each in own[:TRIES])}
    listed = set(target.operators or ())
    print(f"{provider.tool} accepts {len(accepted)} of the {len(cases)} operators that were tried.")
    print("Accepted, and not listed:", *sorted(accepted - listed))
    # A tool may take an operator on integers inside a graph, and no such input or output.
    on_floats = {operator for operator, own in cases.items() if _has_float_ends(own[0][0])}
    print("Listed, and not accepted on floats:", *sorted(listed & on_floats - accepted))


if __name__ == "__main__":
    main(*sys.argv[1:])
