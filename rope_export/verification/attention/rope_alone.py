"""Proves a file that is RoPE and nothing else: each output must be an input, rotated in its place."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import FP32
from rope_export.core.errors import NotRunError
from rope_export.core.float64 import angle_roundings, angles_of, rotate
from rope_export.core.margins import Margin, shares, worst_element
from rope_export.core.rope import Rope
from rope_export.core.scenarios import Scenario, Step
from rope_export.detect.attention.cuts import Cut
from rope_export.onnx_files.interface.signature import CONTENT, TensorInfo
from rope_export.verdict import codes
from rope_export.verification.attention.excerpt import Excerpt
from rope_export.verification.attention.inputs import LayerInputs
from rope_export.verification.attention.results import LayerResult, attempt
from rope_export.verification.attention.roundoff import units_of
from rope_export.verification.attention.setup import Setup
from rope_export.verification.differences import Difference
from rope_export.verification.rope.sweep import MODELS_ROPE
from rope_export.verification.rope_graphs.budget import per_channel
from rope_export.verification.running.cases import Case
from rope_export.verification.scenarios.layers import Planner

# There are several heads, so that a graph which mixes them up shows it.
HEADS = 6
KV_HEADS = 3
PREFIX_TOKENS = 5
# An output is rounded in its tables, in two products and in their sum.
ROUNDINGS = 4


class BareProof:
    """Runs a graph of the RoPE alone. Its methods raise RunError or NotRunError if it cannot be run."""

    def __init__(self, setup: Setup, rope: Rope) -> None:
        evaluator = setup.detection.evaluator
        probe = setup.detection.probes[0]
        model = evaluator.model
        signature = setup.feeder.signature
        self._setup = setup
        self._rope = rope
        self._outputs = [output for output in model.graph.outputs if output.name in setup.detection.outputs]
        self._cut = Cut(evaluator.flow, (), {}, outputs=self._outputs)
        self._excerpt = Excerpt(self._cut, probe, model.opset_imports, model.ir_version, ())
        self._inputs = LayerInputs(setup.feeder, rope)
        self._unit = max(units_of(self._cut, probe, ()))
        self._content = signature.having(*CONTENT)
        self._planner = Planner(
            signature, setup.count, HEADS, rope.layout.head_dim, fixed_grid=setup.fixed_grid, attends=False
        )

    def run(self) -> LayerResult:
        setup = self._setup
        planner = self._planner
        finder = setup.boundary_finder
        result = LayerResult(has_scores=True, has_scale=True)

        usual = planner.usual()
        for scenario in self._with_variations(usual):
            self._attempt(scenario, result, is_required=planner.requires(scenario, usual))
        for scenario in planner.longest():
            self._attempt(scenario, result)

        boundaries = dict.fromkeys(finder.boundaries(self._cut, setup.swept_tables))
        needs = [need for boundary in boundaries for need in planner.around(boundary) if not need.is_optional]
        for need in needs:
            has_run = [self._attempt(scenario, result) for scenario in need.scenarios]
            if not any(has_run):
                result.add_gap(f"{need.what} could not be tried", codes.UNTESTED_RANGE)

        routes = finder.table_routes(self._cut, setup.swept_tables, setup.swept_nodes)
        everywhere = planner.every_position(routes)
        if everywhere is not None:
            result.has_all_positions = all(self._attempt(scenario, result) for scenario in everywhere)
        if not result.steps and not result.differences:
            raise NotRunError(result.cases[0].reason)
        result.require_all_positions()
        return result

    def _with_variations(self, scenarios: list[Scenario]) -> Iterator[Scenario]:
        """Yield the scenarios, then the plain ones again from position 1, and a grid with prefix tokens."""
        yield from scenarios
        # Nothing rotates at position 0, so a lone token must be tried elsewhere too.
        if self._setup.feeder.signature.takes_positions:
            for scenario in scenarios:
                if scenario.plain and scenario.length < self._setup.count and not scenario.steps[0].size.grid:
                    steps = tuple(
                        replace(step, positions=step.positions_on(3) + 1) for step in scenario.steps
                    )
                    yield Scenario(f"{scenario.label}, from position 1", steps)
        size = scenarios[0].steps[0].size
        if self._rope.kind == "grid" and size.grid and not self._setup.fixed_grid:
            yield Scenario.of(size.with_tokens(size.tokens + PREFIX_TOKENS))

    def _attempt(self, scenario: Scenario, result: LayerResult, is_required: bool = False) -> bool:
        """Tell whether the scenario was run. After the first difference, each counts as run."""
        if result.differences:
            return True

        def run(case: Case) -> None:
            if not self._planner.can_run(scenario):
                raise NotRunError("it would need too much time or memory")
            for step in scenario.steps:
                size = replace(step.size, heads=HEADS, kv_heads=KV_HEADS)
                self._compare(replace(step, size=size), case, result)

        return attempt(scenario, run, result, is_required)

    def _compare(self, step: Step, case: Case, result: LayerResult) -> None:
        """Run one step, and record either the step or its first wrong output in `result`."""
        given = self._inputs.given(self._excerpt, self._setup.detection.evaluator.at(step))
        fed = {value.name: array for value, array in given.items() if isinstance(value, ir.Value)}
        for place, (output, actual) in enumerate(zip(self._outputs, self._excerpt.run(given), strict=True)):
            name = str(output.name)
            source = self._source_of(name, place)
            if source.name in fed:
                margin = self._margin(name, actual, fed[source.name], source, step)
                case.add_margin(margin)
                if margin.passed:
                    continue
                case.fail(str(margin))
            else:
                case.fail(f"{name} does not depend on {source.name}")

            text = (
                f"the output {name} is not {source.name} rotated in its place; at {case.label}, {case.reason}"
            )
            result.differences.append(Difference(codes.ROPE_LAYERS, text))
            result.has_scores = False
            return
        result.steps.append(step)

    def _source_of(self, output: str, place: int) -> TensorInfo:
        """Return the input that an output is named after, or else the one in its place."""
        namesakes = [
            info
            for info in self._content
            if info.name in re.split(r"[\W_]+", output) or output.startswith(f"{info.name}_")
        ]
        return namesakes[0] if namesakes else self._content[min(place, len(self._content) - 1)]

    def _margin(self, name: str, actual: np.ndarray, x: np.ndarray, source: TensorInfo, step: Step) -> Margin:
        """Return the worst element of the output `name`, against the input `x` rotated in float64."""
        rope = self._rope
        # A graph may take the rotated part of each head alone.
        head_dim = rope.layout.head_dim if x.shape[-1] % rope.layout.head_dim == 0 else rope.layout.width
        if "tokens" not in source.axes or x.shape[-1] % head_dim or actual.size != x.size:
            raise NotRunError(f"{source.name} and {name} are not the same heads of {head_dim} channels")

        rope = replace(rope, layout=replace(rope.layout, head_dim=head_dim))
        heads = _heads_first(x.astype(np.float32), source, head_dim)
        step = replace(step, size=step.size.with_tokens(heads.shape[2]))
        expected = rotate(rope.layout, heads, self._inputs.phasors(step))
        angles = angles_of(rope, self._inputs.coordinates(step), step.length)
        relative = ROUNDINGS * self._unit + 2 * FP32.roundoff * angle_roundings(angles, rope)
        budget = per_channel(rope, heads, relative, self._unit, FP32.smallest_normal)

        if actual.shape == x.shape:
            actual = _heads_first(actual, source, head_dim)
        elif actual.shape != heads.shape:
            actual = actual.reshape(len(heads), heads.shape[2], -1, head_dim).swapaxes(1, 2)
        error = np.abs(actual - expected)
        if step.mask is not None:
            error *= step.mask[:, None, step.past :, None]
        return worst_element(MODELS_ROPE, name, error, budget, shares(error, budget))


def _heads_first(x: np.ndarray, info: TensorInfo, head_dim: int) -> np.ndarray:
    """Return `[batch, heads, tokens, head_dim]`."""
    token_axis = info.axes.index("tokens")
    x = np.moveaxis(x, token_axis, 1) if "batch" in info.axes else np.moveaxis(x, token_axis, 0)[None]
    return x.reshape(*x.shape[:2], -1, head_dim).swapaxes(1, 2)
