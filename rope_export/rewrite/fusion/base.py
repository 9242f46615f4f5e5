"""What the fusions share: probes at which every dynamic axis varies, and the reasons for what stays."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RunError
from rope_export.core.scenarios import Step
from rope_export.core.sizes import named_layers
from rope_export.core.targets import Target
from rope_export.core.trial_sizes import FUSION_PROBES
from rope_export.detect.probes import PAST, probes, shapes_agree
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.editing import Editor
from rope_export.onnx_files.interface.signature import TensorInfo
from rope_export.onnx_files.nodes import operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.rewrite.base import Rewrite, Workspace
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator

# The length of one axis at each probe.
Lengths = tuple[int, ...]
# The types that the fused kernels take on a CPU.
KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
MOST_COMPUTED_TOKENS = 2**12


class CannotFuseError(Exception):
    """The message completes "It stays as it is, since ..."."""


def varied_probes(file: OnnxFile) -> list[Evaluation]:
    """Return probes at which every dynamic axis varies. If there are several, the last is the far one.

    A length that is padded to a block or cut to a window looks plain at small sizes. The far probe shows it.

    Raises:
        RunError: There are no such probes.
    """
    signature = file.signature
    evaluator = PartialEvaluator(file.model, file.feeder)
    near = probes(evaluator)
    if signature.static:
        return near[:1]
    if signature.decodes and not signature.fixed("past") and not any(probe.step.past for probe in near):
        near[-1] = evaluator.at(replace(near[-1].step, past=PAST))
    all_probes = [*near, _far_probe(evaluator)]

    for info in signature.inputs:
        shapes = {file.feeder.shape(info.name, probe.step) for probe in all_probes}
        for index, (axis, length) in enumerate(zip(info.axes, info.shape, strict=False)):
            is_varied = len({shape[index] for shape in shapes}) > 1
            if length is None and not is_varied and not _is_settled(info, axis):
                raise RunError(f"It is not known what axis {index} of {info.name} counts.")
    return all_probes


def _far_probe(evaluator: PartialEvaluator) -> Evaluation:
    """Return a probe at the largest of the far sizes that the file takes. Only its shapes are ever read."""
    signature = evaluator.feeder.signature
    for size in FUSION_PROBES.of(signature.two_dimensional):
        # A shape that follows from values might need a mask of all the tokens to be computed.
        if evaluator.flow.sized_by_data and size.tokens > MOST_COMPUTED_TOKENS:
            continue
        is_growing = signature.decodes and not signature.fixed("past")
        past = 2 * size.tokens + 1 if is_growing else signature.least_past
        probe = evaluator.at(Step(signature.fitted(size), past=past))
        if shapes_agree(evaluator, probe):
            return probe
    raise RunError("The file takes none of the larger sizes that were tried.")


def _is_settled(info: TensorInfo, axis: str) -> bool:
    """Tell whether a dynamic axis has only one length in truth, as an image's channels do."""
    return info.is_described or axis in ("channels", "axes", "ends")


def axis_lengths(value: ir.Value, probes: Sequence[Evaluation]) -> list[Lengths]:
    """Return the lengths of each axis of a value. Raises RunError if they are not known."""
    return list(zip(*(probe.shape(value) for probe in probes), strict=True))


def fixed_length(lengths: Lengths) -> int | None:
    return lengths[0] if len(set(lengths)) == 1 else None


def type_of(value: ir.Value, probes: Sequence[Evaluation]) -> ir.DataType:
    return ir.DataType(probes[0].type(value).dtype)


def fixed_number(value: ir.Value, probes: Sequence[Evaluation]) -> float | None:
    """Return the one number that a value holds in every run, or None.

    It may be computed from a fixed axis, as the scale of the scores often is.
    """
    if value in probes[0].flow.from_elements or probes[0].type(value).size != 1:
        return None
    for node in upstream([value], inputs_of=value_inputs):
        if operator(node) != "Shape":
            first, *others = (probe.value(node.outputs[0]) for probe in probes)
            if not all(np.array_equal(first, other) for other in others):
                return None
    return float(probes[0].value(value).item())


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one node that reads a value's elements, unless there are others or the caller does."""
    nodes = [node for node in value.consumers() if operator(node) != "Shape"]
    if len(nodes) != 1 or value.is_graph_output() or nodes[0].graph is not value.graph:
        return None
    return nodes[0]


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    """Return the operand of a binary operator that is not `value`."""
    first, second = filter(None, node.inputs)
    return second if first is value else first


def cast(editor: Editor, value: ir.Value, own: ir.DataType, wanted: ir.DataType) -> ir.Value:
    return value if own == wanted else editor.op("Cast", value, to=wanted)


class Reasons:
    """Gathers why layers stay as they are, so that each reason is reported once."""

    def __init__(self) -> None:
        self._layers = defaultdict[str, list[int]](list)

    def add(self, layer: int, error: Exception) -> None:
        self._layers[str(error).rstrip(".")].append(layer)

    def lines(self, outcome: str) -> list[str]:
        return [f"{named_layers(layers)}: {outcome}, since {why}" for why, layers in self._layers.items()]


Plan = TypeVar("Plan", bound=Sized)


class OpsetRewrite(Rewrite, Generic[Plan]):
    """A fusion whose nodes need the target's opset. That is raised only if there is something to fuse."""

    def __init__(self, workspace: Workspace, target: Target) -> None:
        super().__init__(workspace)
        self.target = target
        self.left_alone: list[str] = []

    def rewrite(self, model: ir.Model) -> None:
        plan = self.plan()
        if plan and model.opset_imports[""] < self.target.opset:
            self.workspace.raise_opset(self.target.opset)
            plan = self.plan()
        self.observed.left_alone += self.left_alone
        if plan:
            self.apply(plan)

    @abstractmethod
    def plan(self) -> Plan:
        """Read the graph as it is now, and set `left_alone`."""

    @abstractmethod
    def apply(self, plan: Plan) -> None:
        """Change the graph."""


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
