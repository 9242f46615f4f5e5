"""For a file that is RoPE and nothing else: whether each output is an input, rotated in its place."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core import codes
from rope_export.core.errors import RunError
from rope_export.core.findings import node_name
from rope_export.detect.attention import History
from rope_export.detect.regions import MOVES, VIEWS
from rope_export.detect.routes import UNKNOWN, RouteFinder, Routes
from rope_export.detect.sites import Detection
from rope_export.detect.terms import NotRopeError
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.signature import Signature, TensorInfo
from rope_export.rewrite.output_guard import is_guard
from rope_export.runtimes.partial import Evaluation
from rope_export.verification.rope.differences import Difference
from rope_export.verification.rope.wiring import MIXED_POSITIONS

NOT_FOLLOWED = "the output {} could not be followed back to an input"


def output_differences(found: Detection) -> Iterator[Difference]:
    signature = found.evaluator.feeder.signature
    for output in found.evaluator.model.graph.outputs:
        history = found.outputs.get(str(output.name))
        if history is None:
            continue
        if history.unrotated and history.doubt:
            yield Difference(codes.ROPE_UNREADABLE, history.doubt)
        elif history.unrotated or history.twice:
            text = f"the output {output.name} is {'rotated twice' if history.twice else 'not rotated'}"
            yield Difference(codes.ROPE_LAYERS, text)
        elif node := _arithmetic_behind(output, history, found.probes[0]):
            text = (
                f"the output {output.name} is not the rotation alone, since {node_name(node)} changes it too"
            )
            yield Difference(codes.ROPE_UNREADABLE, text, node=node)
        else:
            for probe in found.probes:
                try:
                    yield from _route_differences(output, history, _with_heads(found, probe), signature)
                except (RunError, NotRopeError) as error:
                    text = f"{NOT_FOLLOWED.format(output.name)}. {str(error).rstrip('.')}"
                    yield Difference(codes.ROPE_UNREADABLE, text)


def _with_heads(found: Detection, probe: Evaluation) -> Evaluation:
    """One head could not be mixed up with another."""
    return found.evaluator.at(replace(probe.step, size=replace(probe.step.size, heads=3, kv_heads=3)))


def _arithmetic_behind(output: ir.Value, history: History, probe: Evaluation) -> ir.Node | None:
    rotating = {node for each in history.rotations if each.region for node in each.region.nodes}
    nodes = upstream(
        [output], inputs_of=lambda node: [v for v in value_inputs(node) if v in probe.flow.content]
    )
    others = (node for node in nodes if node not in rotating and not is_guard(node))
    return next((node for node in others if operator(node) not in (*MOVES, *VIEWS, "If")), None)


def _route_differences(
    output: ir.Value, history: History, probe: Evaluation, signature: Signature
) -> Iterator[Difference]:
    routes = RouteFinder(probe, history.rotations).follow(output, -1)
    inputs = list(output.graph.inputs if output.graph else ())
    sources = np.unique(routes.input)
    if UNKNOWN in sources:
        yield Difference(codes.ROPE_UNREADABLE, NOT_FOLLOWED.format(output.name))
        return
    if len(sources) > 1:
        names = " and ".join(str(inputs[each].name) for each in sources)
        yield Difference(codes.ROPE_LAYERS, f"the output {output.name} is made from {names}")
        return
    source, name = inputs[sources[0]], str(output.name)
    shape, head_dim = probe.shape(source), max(each.pattern.head_dim for each in history.rotations)
    namesakes = [each for each in inputs if each in probe.flow.content and name.startswith(f"{each.name}_")]
    if namesakes and source not in namesakes:
        yield Difference(codes.ROPE_LAYERS, f"the output {name} is made from {source.name}")
    elif _mixes_positions(routes, shape, next(each for each in signature.inputs if each.name == source.name)):
        yield Difference(codes.ROPE_POSITIONS, MIXED_POSITIONS.format(name=source.name))
    elif shape == probe.shape(output):
        width = head_dim if shape[-1] % head_dim == 0 else shape[-1]
        if (routes.element // width != routes.start // width).any():
            text = f"the output {name} has its heads or tokens in another order than {source.name}"
            yield Difference(codes.ROPE_POSITIONS, text)


def _mixes_positions(routes: Routes, shape: tuple[int, ...], source: TensorInfo) -> bool:
    """The axis of the tokens must decide the row of the tables, together with the batch."""
    placed = routes.table_row != UNKNOWN
    index = np.unravel_index(routes.element[placed], shape)
    rows = routes.table_row[placed]

    def decides(axis: int) -> bool:
        tokens = index[0] * shape[axis] + index[axis]
        return np.unique([tokens, rows], axis=1).shape[1] == len(np.unique(tokens))

    axes = [source.axes.index("tokens")] if "tokens" in source.axes else range(len(shape) - 1)
    return len(shape) > 1 and not any(map(decides, axes))
