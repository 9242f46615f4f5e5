"""One attention layer of a file, which runs on probes and carries its own cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import NotRunError, RunError
from rope_export.core.layer_probes import Probes
from rope_export.core.scenarios import Step
from rope_export.detect.attention.cuts import Cut
from rope_export.detect.attention.projections import Projection
from rope_export.detect.probes import probe_that_runs
from rope_export.detect.sites import Detection
from rope_export.onnx_files.interface.cache import Cache
from rope_export.onnx_files.interface.signature import CONTENT
from rope_export.runtimes.ort import has_cpu_kernel
from rope_export.runtimes.weightless.evaluator import Evaluation
from rope_export.verification.attention.binding import Binding
from rope_export.verification.attention.excerpt import Excerpt
from rope_export.verification.attention.few_queries import PLACES, ROWS, FewQueries, row_slots
from rope_export.verification.attention.inputs import LayerInputs


def probe_for(detection: Detection, cut: Cut) -> Evaluation:
    """Return a small step at which the cut's branch is taken."""
    return probe_that_runs(cut.attentions[0].node, detection.probes)


@dataclass(frozen=True)
class _Branch:
    """One cut of a layer, ready to run. A layer has several only if its attention is inside an If."""

    cut: Cut
    binding: Binding
    excerpt: Excerpt
    # Makes the excerpt for long prompts, if the cut allows one.
    few_queries: Callable[[], Excerpt] | None
    # Whether the projections have the tokens on their first axis, and the batch on their second.
    is_sequence_first: bool
    # The channels that the output projection takes, and whether its other axes are those of the projections.
    output_channels: int
    keeps_axes: bool


class FileLayer:
    """Building or running one raises RunError, or NotRunError where it cannot be fed."""

    def __init__(self, detection: Detection, bound: Mapping[Cut, Binding], inputs: LayerInputs) -> None:
        self.bound = bound
        self.inputs = inputs
        self._evaluator = detection.evaluator
        self._branches = [_branch(detection, cut, binding) for cut, binding in bound.items()]
        entries = self._branches[0].cut.cache
        # The axis of the tokens in each past that has one.
        self.token_axes = {str(entry.past): entry.axis for entry in entries if entry.axis is not None}
        self._signature = replace(inputs.feeder.signature, cache=tuple(entries))
        # The shapes of the projections follow from a step's size alone.
        self._shapes: dict[tuple[ir.Value, object], tuple[int, ...]] = {}
        self._evaluation_at = cache(self._evaluator.at)

    @property
    def takes_few_queries(self) -> bool:
        return all(branch.few_queries for branch in self._branches)

    def attended(self, step: Step) -> Step:
        """Return the step with as many tokens as reach attention, such as patches and prefix tokens."""
        source = self._branch_for(step).cut.sources[0]
        shape = self._shape(source, step)
        tokens, rest = divmod(math.prod(shape) // shape[source.channel_axis], step.size.batch)
        is_plain = step.positions is None and step.mask is None and not step.past
        patches = math.prod(step.size.grid or [1])
        if rest or tokens < patches or (tokens != step.size.tokens and not is_plain):
            raise NotRunError(f"{tokens:,} tokens reach attention from {step.size}")
        return replace(step, size=step.size.with_tokens(tokens))

    def run(self, step: Step, probes: Probes, past: Arrays) -> tuple[np.ndarray, Arrays]:
        """Return `[batch, tokens, width]`, and the cache for the next step."""
        branch = self._branch_for(step)
        carried = Cache(self._signature)
        carried.tensors = dict(past)
        cut = branch.cut
        binding = branch.binding
        excerpt = branch.few_queries() if branch.few_queries and probes.rows is not None else branch.excerpt

        given = self.inputs.given(excerpt, self._evaluation_at(step), carried)
        if probes.rows is not None:
            given[ROWS] = probes.rows
            given[PLACES] = np.searchsorted(probes.rows, np.arange(probes.columns.shape[1]))
        for source, columns in zip(cut.sources, binding.columns, strict=True):
            given[source.result] = self._laid_out(probes.columns[..., columns], source, step, branch)
        for source in cut.bystanders:
            given[source.result] = step.random().standard_normal(self._shape(source, step), np.float32)
        for slot, weight in binding.weights.items():
            given[slot] = probes.weights[weight.name].reshape(
                self._evaluation_at(step).shape(cut.constants[slot])
            )
        for slot in binding.biases:
            given[slot] = np.zeros(self._evaluation_at(step).shape(cut.constants[slot]), np.float32)

        result, *presents = excerpt.run(given)
        self._require_fitting_shape(result, step, branch)
        by_name = {str(entry.present): array for entry, array in zip(cut.cache, presents, strict=True)}
        carried.update(step, by_name)
        self._evaluation_at.cache_clear()
        return _by_token(result, probes.columns.shape[:2], branch), carried.tensors

    def _require_fitting_shape(self, result: np.ndarray, step: Step, branch: _Branch) -> None:
        """Raise RunError if the nodes after the cut, which are never run, could not take this result."""
        cut = branch.cut
        source = cut.sources[0]
        axes = _without_axis(result.shape, cut.output_channel_axis)
        has_other_axes = axes != _without_axis(self._shape(source, step), source.channel_axis)
        has_other_channels = result.shape[cut.output_channel_axis] != branch.output_channels
        if has_other_channels or (branch.keeps_axes and has_other_axes):
            raise RunError(f"Its result has the shape {list(result.shape)}, which does not fit what follows.")

    def _branch_for(self, step: Step) -> _Branch:
        for branch in self._branches:
            if not branch.cut.branches or self._evaluation_at(step).runs(branch.cut.attentions[0].node):
                return branch
        raise RunError("It is in a branch that this step does not take.")

    def _shape(self, source: Projection, step: Step) -> tuple[int, ...]:
        key = source.result, step.size
        if key not in self._shapes:
            self._shapes[key] = self._evaluation_at(step).shape(source.result)
        return self._shapes[key]

    def _laid_out(self, columns: np.ndarray, source: Projection, step: Step, branch: _Branch) -> np.ndarray:
        """Turn `[batch, tokens, width]` into the shape that the file's projection gives."""
        shape = list(self._shape(source, step))
        width = shape.pop(source.channel_axis)
        if math.prod(shape) * width != columns.size:
            raise NotRunError("its projections have different numbers of tokens")
        columns = columns.swapaxes(0, 1) if branch.is_sequence_first else columns
        return np.moveaxis(columns.reshape(*shape, width), -1, source.channel_axis)


def _branch(detection: Detection, cut: Cut, binding: Binding) -> _Branch:
    model = detection.evaluator.model
    probe = probe_for(detection, cut)
    for attention in cut.attentions:
        node = attention.node
        if node.domain and not has_cpu_kernel(node):
            raise NotRunError(f"{node.op_type} has no kernel for the CPU, and is not read in this form")

    fed_slots = {*binding.weights, *binding.biases}
    arguments = cut, probe, model.opset_imports, model.ir_version, fed_slots
    excerpt = Excerpt(*arguments)

    signature = detection.evaluator.feeder.signature
    unknown_inputs = {info.name for info in signature.having(*CONTENT) if not info.says_where}
    for value in excerpt.graph_inputs:
        if value.name in unknown_inputs:
            raise NotRunError(f"it reads the input {value.name}, whose meaning is not known")

    shape = probe.shape(cut.sources[0].result)
    batch = probe.step.size.batch
    is_sequence_first = len(shape) == 3 and shape[1] == batch and shape[0] != batch and shape[0] > 1
    thinning = row_slots(cut, probe)
    few_queries = cache(partial(FewQueries, *thinning, *arguments)) if thinning else None

    output_shape = probe.shape(cut.outputs[0])
    output_axes = _without_axis(output_shape, cut.output_channel_axis)
    keeps_axes = output_axes == _without_axis(shape, cut.sources[0].channel_axis)
    output_channels = output_shape[cut.output_channel_axis]
    return _Branch(cut, binding, excerpt, few_queries, is_sequence_first, output_channels, keeps_axes)


def _without_axis(shape: Sequence[int], axis: int) -> list[int]:
    return np.delete(shape, axis).tolist()


def _by_token(result: np.ndarray, batch_and_tokens: Sequence[int], branch: _Branch) -> np.ndarray:
    """Turn the input of the file's output projection into `[batch, tokens, width]`."""
    batch, tokens = batch_and_tokens
    result = np.moveaxis(result, branch.cut.output_channel_axis, -1)
    if not result.size or result.size % (batch * tokens):
        raise NotRunError(f"its output projection takes {list(result.shape)} for {tokens:,} tokens")
    if branch.is_sequence_first:
        return result.reshape(tokens, batch, -1).swapaxes(0, 1)
    return result.reshape(batch, tokens, -1)
