"""Compares one step's outputs with float64 and eager PyTorch, in chunks of tokens to bound the memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from rope_export.core.dtypes import Arrays
from rope_export.core.float64 import Angles, angles_of
from rope_export.core.margins import Margin, shares, worst_element
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Floats
from rope_export.graphs.module import RopeModule, to_torch
from rope_export.graphs.plan import Plan
from rope_export.runtimes.session import Session
from rope_export.verification.rope_graphs.budget import Arithmetic, per_channel
from rope_export.verification.rope_graphs.expected import as_table, coordinates, expected_outputs

CHUNK_ELEMENTS = 2**17
MIN_CHUNK_TOKENS = 16
EMULATED_TOKENS = 4096
FLOAT64 = "float64"
EAGER = "eager"


@dataclass
class Comparison:
    """One run against one expectation. The arrays hold each token's worst, `[batch, tokens]`."""

    margin: Margin
    errors: Floats
    budgets: Floats
    shares: Floats

    def add(self, name: str, tokens: slice, actual: np.ndarray, expected: Floats, budget: Floats) -> None:
        """Compare one output at a chunk of tokens, and keep whatever is the worst so far."""
        with np.errstate(invalid="ignore"):
            error = np.abs(actual.astype(np.float64) - expected)
        used = shares(error, budget)
        indices = np.arange(tokens.start, tokens.stop)
        chunk_margin = worst_element(self.margin.against, name, error, budget, used, indices)
        self.margin = self.margin.worse(chunk_margin)

        for per_token, values in ((self.errors, error), (self.budgets, budget), (self.shares, used)):
            worst = values.max(axis=(1, 3)) if values.ndim == 4 else values.max(axis=-1)
            per_token[:, tokens] = np.maximum(per_token[:, tokens], worst)


@dataclass(frozen=True)
class Run:
    """What the graph returned in one way of running it, and the arithmetic of that way."""

    outputs: Arrays
    arithmetic: Arithmetic


@dataclass
class StepComparer:
    """Compares the runs of one step, which all had these feeds."""

    plan: Plan
    module: RopeModule
    step: Step
    feeds: Arrays
    _whole_eager: dict[str, torch.Tensor] = field(default_factory=dict)

    def shape_problem(self, outputs: Arrays) -> str | None:
        """Describe the first output of a wrong shape. Call this first, since numpy would broadcast it."""
        size = self.step.size
        sizes = {"batch": size.batch, "heads": size.heads, "kv_heads": size.kv_heads, "tokens": size.tokens}
        for name, (_, dims) in self.plan.outputs.items():
            wanted = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
            if outputs[name].shape != wanted:
                return f"{name} has shape {list(outputs[name].shape)}, not {list(wanted)}"
        return None

    def compare(self, runs: Mapping[str, Run]) -> dict[str, Comparison]:
        """Compare every run with float64, and the one named FLOAT64 with eager PyTorch too."""
        rope = self.plan.rope
        size = self.step.size
        results = {}
        for name in (*runs, EAGER):
            errors, budgets, used = np.zeros((3, size.batch, size.tokens))
            results[name] = Comparison(Margin(name), errors, budgets, used)

        positions = coordinates(rope, self.step)
        length = self.step.length
        eager_arithmetic = Arithmetic.of(self.plan, length)
        arithmetics = {eager_arithmetic, *(run.arithmetic for run in runs.values())}

        for tokens in self._chunks():
            angles = angles_of(rope, positions[..., tokens], length)
            eager = self._eager(tokens)
            for output, expected in expected_outputs(self.plan, self.feeds, angles, tokens).items():
                budget_of = {
                    arithmetic: self._budget(arithmetic, output, angles, tokens) for arithmetic in arithmetics
                }
                for name, run in runs.items():
                    actual = run.outputs[output][..., tokens, :]
                    budget = budget_of[run.arithmetic]
                    results[name].add(output, tokens, actual, expected, budget)
                    if name == FLOAT64:
                        # Eager PyTorch rounds too.
                        joint_budget = budget + budget_of[eager_arithmetic]
                        results[EAGER].add(output, tokens, actual, eager[output], joint_budget)
        return results

    def _chunks(self) -> Iterator[slice]:
        size = self.step.size
        elements_per_token = size.batch * size.heads * self.plan.rope.layout.head_dim
        return _slices(size.tokens, max(CHUNK_ELEMENTS // elements_per_token, MIN_CHUNK_TOKENS))

    def _budget(self, arithmetic: Arithmetic, output: str, angles: Angles, tokens: slice) -> Floats:
        rope = self.plan.rope
        if self.plan.kind == "tables":
            return as_table(rope, rope.amplitude * arithmetic.table_error(rope, angles))

        x = self.feeds[output.removesuffix("_rot")][:, :, tokens]
        rotated = arithmetic.rotation_error(rope, angles)
        budget = per_channel(rope, x, rotated, arithmetic.input_error, arithmetic.floor)
        if not arithmetic.rounds_inputs:
            # Prefix tokens are not rotated, so they must come out exactly.
            prefix_tokens = max(self.step.size.prefix - tokens.start, 0)
            budget[:, :, :prefix_tokens] = 0
        return budget

    def _eager(self, tokens: slice) -> dict[str, Floats]:
        """Return the torch module's outputs at these tokens."""
        if self.step.positions is None:
            # A grid cannot be cut into chunks, so it is run once and kept.
            if not self._whole_eager:
                self._whole_eager = self._run_eager(self.feeds)
            return {name: whole[..., tokens, :].double().numpy() for name, whole in self._whole_eager.items()}
        outputs = self._run_eager(self._feeds_at(tokens))
        return {name: part[..., :-1, :].double().numpy() for name, part in outputs.items()}

    def _feeds_at(self, tokens: slice) -> Arrays:
        """Return the feeds at these tokens, and at one more that the caller must drop from the outputs.

        That is the token with the largest position, which decides the frequencies.
        """
        assert self.step.positions is not None
        kept = np.r_[tokens, self._farthest_token]
        feeds = {name: self.feeds[name][:, :, kept] for name in "qk" if name in self.feeds}
        token_axis = 0 if self.plan.rope.kind == "axial" else -1
        feeds["position_ids"] = self.feeds["position_ids"].take(kept, axis=token_axis)
        return feeds

    @cached_property
    def _farthest_token(self) -> int:
        assert self.step.positions is not None
        return int(self.step.positions.max(axis=(0, 1)).argmax())

    def emulated(self, session: Session) -> Arrays:
        """Run the step on an emulator, in chunks if the graph allows, since it keeps every intermediate."""
        tokens = self.step.size.tokens
        if self.plan.fixed or self.step.positions is None or tokens <= EMULATED_TOKENS:
            return session.run(self.feeds)
        runs = [session.run(self._feeds_at(chunk)) for chunk in _slices(tokens, EMULATED_TOKENS)]
        return {name: np.concatenate([run[name][..., :-1, :] for run in runs], axis=-2) for name in runs[0]}

    def _run_eager(self, feeds: Arrays) -> dict[str, torch.Tensor]:
        with torch.no_grad():
            outputs = self.module(*(to_torch(feeds[name]) for name in self.plan.inputs))
        return dict(zip(self.plan.outputs, outputs, strict=True))


def _slices(total: int, length: int) -> Iterator[slice]:
    """Yield the consecutive slices of at most `length` that cover `total` tokens."""
    for start in range(0, total, length):
        yield slice(start, min(start + length, total))
