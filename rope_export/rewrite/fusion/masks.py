"""Tells whether an Attention node's mask is one that a kernel can make by itself.

Its nodes must only compare sums of indices, and read no input but the padding. Such a mask can change only
at the lengths that its own constants mark. It is evaluated on both sides of each, in prompts, in cached steps
and with padding, and must hide the same keys as the simple rule does in all of them.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from rope_export.core.errors import RequestError, RunError
from rope_export.core.position_range import FP32_POSITIONS
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.attention.boundaries import COMPARISONS, BoundaryFinder, Route
from rope_export.detect.attention.cuts import Cut
from rope_export.onnx_files.dataflow import upstream, value_inputs
from rope_export.onnx_files.interface.signature import Role
from rope_export.onnx_files.nodes import input_at, operator
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.onnx_files.precision import MOVES
from rope_export.rewrite.fusion.base import CannotFuseError, axis_lengths
from rope_export.rewrite.fusion.layers import MASK_INPUT, PAST_INPUT
from rope_export.rewrite.fusion.scores import HIDDEN
from rope_export.runtimes.weightless.evaluator import Evaluation, PartialEvaluator

# A longer prompt has too large a mask, so only cached steps are tried at a boundary past this.
LONGEST_PROMPT = 2**12 + 64
SHORT_PROMPT = 11
# These decide something. On sizes alone, that would be a switch, such as between prompts and steps.
DECISIONS = (*COMPARISONS, "Min", "Clip")
SIMPLE_OPERATORS = (
    *MOVES, *DECISIONS, "Shape", "Size", "Constant", "ConstantOfShape", "Range", "Trilu", "Where",
    "And", "Or", "Not", "Add", "Sub", "Mul", "Neg", "Abs", "Max", "CumSum",
    "ReduceMin", "ReduceMax", "ReduceSum",
)  # fmt: skip


@dataclass(frozen=True)
class Visibility:
    """Which keys a query sees."""

    is_causal: bool
    # Whether padding, as the graph's mask input marks it, is hidden.
    hides_padding: bool
    # The number of keys that a causal query sees, its own included, if that is limited.
    window: int | None = None

    def at(self, step: Step, queries: int, keys: int) -> np.ndarray:
        """Return `[batch or 1, 1, queries, keys]`, where the queries are the last of the keys."""
        distances = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        visible = (distances >= 0) | (not self.is_causal)
        if self.window:
            visible &= distances < self.window
        if self.hides_padding and step.mask is not None:
            return visible & step.mask[:, None, None]
        return visible[None, None]


def padding_input(file: OnnxFile) -> ir.Value | None:
    """Return the input that has a 1 for each real token and a 0 for padding, if the file has just that."""
    masks = file.signature.having(Role.MASK)
    if len(masks) != 1 or masks[0].axes not in (("batch", "total"), ("batch", "tokens")):
        return None
    return next(value for value in file.model.graph.inputs if value.name == masks[0].name)


class MaskReader:
    """Reads the masks of one graph, each once."""

    def __init__(self, file: OnnxFile, probes: Sequence[Evaluation]) -> None:
        self._signature = file.signature
        self._padding = padding_input(file)
        self._probes = probes
        self._evaluator = PartialEvaluator(file.model, file.feeder)
        self._read: dict[Hashable, Visibility | None] = {}

    def visibility(self, node: ir.Node) -> Visibility | None:
        """Return the rule of a packed Attention node, or None if it follows none."""
        is_causal = bool(node.attributes.get_int("is_causal"))
        mask = input_at(node, MASK_INPUT)
        q, k = filter(None, node.inputs[:2])
        tokens = axis_lengths(q, self._probes)[1]
        if axis_lengths(k, self._probes)[1] != tokens and (mask or is_causal):
            return None
        if mask is None:
            return Visibility(is_causal, hides_padding=False)
        # The steps below say which of their tokens are padding, so those must be attention's tokens.
        if tokens != tuple(probe.step.size.tokens for probe in self._probes):
            return None
        key = mask, is_causal, input_at(node, PAST_INPUT) is None
        if key not in self._read:
            self._read[key] = None
            with suppress(RunError, RequestError, CannotFuseError):  # The node then keeps its mask.
                self._read[key] = self._rule_of(node, mask)
        return self._read[key]

    def _rule_of(self, node: ir.Node, mask: ir.Value) -> Visibility | None:
        signature = self._signature
        has_past = input_at(node, PAST_INPUT) is not None
        if signature.two_dimensional or signature.cache_layout != "growing" or has_past != signature.decodes:
            return None
        nodes = upstream([mask], inputs_of=value_inputs)
        read = {mask, *(value for earlier in nodes for value in value_inputs(earlier))}
        inputs = {value for value in read if value.is_graph_input() and not value.is_initializer()}
        if not inputs <= {self._padding} or not all(map(self._is_simple, nodes)):
            return None

        steps = [step for length in self._boundaries(mask) for step in self._steps_around(length)]
        visible = {step: self._visible(node, mask, step) for step in (*self._usual_steps(), *steps)}
        longest = max(visible, key=lambda step: (step.mask is None, step.total))
        count = int(visible[longest][0, 0, -1].sum())
        window = count if count < longest.total else None
        if window:
            visible |= {step: self._visible(node, mask, step) for step in self._steps_around(window)}

        hides_padding = bool(inputs)
        for rule in (Visibility(True, hides_padding, window), Visibility(False, hides_padding)):
            if all(_agrees(rule, step, seen) for step, seen in visible.items()):
                return rule
        return None

    def _is_simple(self, node: ir.Node) -> bool:
        """Tell whether a node of a mask is of the simple kind, and switches nothing for a whole step."""
        result = node.outputs[0]
        if result not in self._evaluator.flow.dependent:
            return True
        is_to_boolean = operator(node) == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL
        if operator(node) not in DECISIONS and not is_to_boolean:
            return operator(node) in SIMPLE_OPERATORS
        short, longer = self._two_lengths
        if short.shape(result) != longer.shape(result):
            return True
        # TorchScript looks for -1 among the lengths of each Expand.
        return operator(node) == "Equal" and any(self._is_negative(value) for value in node.inputs if value)

    def _is_negative(self, value: ir.Value) -> bool:
        return all((probe.value(value) < 0).all() for probe in self._two_lengths)

    @cached_property
    def _two_lengths(self) -> list[Evaluation]:
        """Two steps that differ in their tokens and in their past, and not in their batch."""
        signature = self._signature
        lengths = 4, SHORT_PROMPT
        steps = [Step(signature.fitted(Size(length)), past=length * signature.decodes) for length in lengths]
        return [self._evaluator.at(step) for step in steps]

    def _boundaries(self, mask: ir.Value) -> set[int]:
        """Return the lengths that the mask's constants mark."""
        finder = BoundaryFinder(self._evaluator, FP32_POSITIONS)
        cut = Cut(self._evaluator.flow, attentions=(), branches={}, outputs=[mask])
        if finder.table_routes(cut, swept=(), inside=()):
            raise CannotFuseError("it is stored, and any of its rows may be another")
        lengths = set[int]()
        for boundary in finder.boundaries(cut, swept=()):
            by_route = dict(boundary.lengths)
            length = max(by_route.values())
            if length >= FP32_POSITIONS:
                continue
            if length > LONGEST_PROMPT and Route.PAST not in by_route:
                raise CannotFuseError("it changes in a prompt that is too long to try")
            lengths.update(max(length, 1) for length in by_route.values())
        return lengths

    def _usual_steps(self) -> Iterator[Step]:
        signature = self._signature
        for tokens, past in ((SHORT_PROMPT, 0), (1, 0), (1, SHORT_PROMPT), (4, SHORT_PROMPT)):
            if past and not signature.decodes:
                continue
            size = signature.fitted(Size(tokens, batch=3))
            step = Step(size, past=past)
            yield step
            if self._padding is not None:
                for seed in range(2):
                    yield replace(step, mask=step.random(seed).random((size.batch, step.total)) < 0.7)

    def _steps_around(self, length: int) -> Iterator[Step]:
        signature = self._signature
        if length <= LONGEST_PROMPT:
            yield Step(signature.fitted(Size(length + 4)))
        if signature.decodes:
            for past in (*range(max(length - 3, 0), length + 2), 2 * length + 3):
                yield Step(signature.fitted(Size(1)), past=past)
                yield Step(signature.fitted(Size(4)), past=past)

    def _visible(self, node: ir.Node, mask: ir.Value, step: Step) -> np.ndarray:
        """Return which keys each query sees. Raise CannotFuseError if the mask also shifts the scores."""
        array = self._evaluator.at(step).value(mask)
        if array.dtype != bool:
            if not ((array == 0) | (array <= HIDDEN)).all():
                raise CannotFuseError("it is a bias")
            array = array == 0
        own_rule = Visibility(bool(node.attributes.get_int("is_causal")), hides_padding=False)
        if array.shape[-2:] != (step.size.tokens, step.total):
            raise CannotFuseError("it does not have a column for each key")
        return array & own_rule.at(step, step.size.tokens, step.total)


def _agrees(rule: Visibility, step: Step, seen: np.ndarray) -> bool:
    """Tell whether every query sees what the rule says. One that it gives no key may see anything."""
    wanted = rule.at(step, *seen.shape[-2:])
    return not ((seen != wanted) & wanted.any(-1, keepdims=True)).any()
