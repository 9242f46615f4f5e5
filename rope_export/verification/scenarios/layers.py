"""The scenarios for a layer: the usual ones, both sides of each boundary, and the longest cheap ones."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from rope_export.core.errors import NotRunError
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.detect.attention.boundaries import Boundary, Route
from rope_export.detect.tables.sampling import COUNTERS
from rope_export.onnx_files.interface.signature import Signature
from rope_export.system.memory import available_memory
from rope_export.verification.scenarios.sequences import TokenSequence
from rope_export.verification.scenarios.whole_models import Reach, model_scenarios

# Scores in one step: of a scenario that is run because it is cheap, and of one that a boundary needs.
CHEAP_SCORES = 2**22
MOST_SCORES = 2**30
# The elements of a cheap past, with its keys repeated for each head. It has this many tokens at least.
CHEAP_PAST = 2**20
LEAST_FAR_PAST = 2048
# Bytes that a step holds at once for each score, and for each element of such a past.
BYTES_PER_SCORE = 16
BYTES_PER_PAST_ELEMENT = 32
# Past this position, the rounding of fp32 angles would hide what a probe can show.
FARTHEST = 2**17
# The usual scenarios have both sides of any boundary up to here.
SHORT = 8
# A long past is made from the keys of this many first tokens, and then these steps are run.
FIRST_TOKENS = 8
LAST_STEPS = (3, 1, 1, 1, 1, 1)
CHUNK = 128
MOST_STEPS = 2048
MANY_ROWS = 9
# An element of a mask costs as much as this many scores, with the indices that it is made from.
MASK_COST = 4


@dataclass(frozen=True)
class Need:
    """One of these scenarios must run, or else `what` is not covered."""

    what: str
    scenarios: Sequence[Scenario]
    is_optional: bool = False


@dataclass(frozen=True)
class Planner:
    signature: Signature
    # The positions in range, or the patches along a side.
    count: int
    heads: int
    head_dim: int
    # Where the RoPE's frequencies change, if they do.
    threshold: int | None = None
    # The one grid of a file that does not show its own.
    fixed_grid: Size | None = None
    # False for a graph of the RoPE alone, in which a prompt does not cost its square.
    attends: bool = True
    window: int | None = None
    # Whether a long prompt can be run with a few of its queries, so that only its mask costs the square.
    has_few_queries: bool = False

    @property
    def _room(self) -> int:
        return min(self.count // self.signature.positions_per_token, self.signature.capacity or self.count)

    @property
    def _takes_past(self) -> bool:
        return self.signature.decodes and not self.signature.needs_full_past

    def usual(self) -> list[Scenario]:
        """The first of them has several tokens, so that it shows the scores."""
        signature = self.signature
        if self.fixed_grid:
            return [Scenario.of(self.fixed_grid)]
        # A decoder may take the threshold from its length, and not from the positions that it is given.
        last = min(self.count // signature.positions_per_token, FARTHEST)
        last = min(last, max(self.threshold, 2 * SHORT)) if self.threshold and signature.decodes else last
        # One step of a file with fixed sizes may be longer than either.
        full_past = (signature.fixed("past") or 0) if signature.needs_full_past else 0
        last = max(last, full_past + (signature.fixed("tokens") or 0))
        reach = Reach(last - 1, long_inputs=False, takes_positions=not signature.is_resampled)
        scenarios = model_scenarios(signature, signature.two_dimensional, [], reach)
        scenarios = [
            scenario for scenario in scenarios if self.is_cheap(scenario) or signature.fixed("tokens")
        ] or scenarios[:1]
        if not scenarios:
            raise NotRunError("the file takes no size within the range")
        first = next((scenario for scenario in scenarios if scenario.steps[-1].total > 2), scenarios[0])
        others = [scenario for scenario in scenarios if scenario is not first]
        return [first, *others, *self._wide_batch(), *self._steps_after_right_padding()]

    def requires(self, scenario: Scenario, usual: Sequence[Scenario]) -> bool:
        """Tell whether one of the usual scenarios must run. A vision model need not take every grid."""
        return not self._is_grid or scenario is usual[0]

    def longest(self) -> Iterator[Scenario]:
        """Yield the longest prompt and the longest past that are cheap."""
        tokens = math.isqrt(CHEAP_SCORES // self.heads) if self.attends else LEAST_FAR_PAST
        yield from self._prompts(
            min(math.isqrt(tokens), self.count) if self._is_grid else min(tokens, self._room), True
        )
        if self._takes_past:
            past = max(CHEAP_PAST // (self.heads * self.head_dim), LEAST_FAR_PAST)
            yield from self._cached(min(past, self._room))
            slots = self.signature.slots
            if self.signature.recycles_cache and slots and slots <= CHUNK:
                # Every slot is really written, since the order in which a ring fills them is its own affair.
                yield from self._stepwise(
                    min(2 * slots + SHORT, self._room), self.signature.fixed("tokens") or 1
                )

    def around(self, boundary: Boundary, needs_prompt: bool = False) -> list[Need]:
        """Return nothing if the boundary lies out of range, or the usual scenarios have both its sides.

        Any route that runs will do, unless `needs_prompt`: a file may treat a prompt otherwise than a step.
        """
        by_route: dict[Route, list[Scenario]] = {}
        for route, length in boundary.lengths:
            if length > SHORT or (length > 1 and boundary.is_point):
                lengths = (length, 2 * length) if boundary.repeats else (length,)
                by_route[route] = [scenario for each in lengths for scenario in self._across(route, each)]
        length = max((length for _, length in boundary.lengths), default=0)
        # A boundary at the very end of the range has no other side.
        is_optional = (
            length >= (self.count if self._is_grid else self._room) and Route.POSITIONS not in by_route
        )
        prompts = by_route.pop(Route.PROMPT, []) if needs_prompt and Route.POSITIONS not in by_route else []
        others = [scenario for each in by_route.values() for scenario in each]
        needs = {f"both sides of {length:,} tokens": others, f"a prompt past {length:,} tokens": prompts}
        return [Need(what, scenarios, is_optional) for what, scenarios in needs.items() if scenarios]

    def every_position(self, routes: Collection[Route]) -> list[Scenario] | None:
        """Return scenarios in which each position is a query's and a key's, or None if they cost too much."""
        if self.fixed_grid or not routes:
            return []
        if self._is_grid and set(routes) != {Route.POSITIONS}:
            return [scenario for side in range(1, self.count + 1) for scenario in self._prompts(side)]
        scenarios = list(self._given_chunks()) if Route.POSITIONS in routes else []
        if set(routes) - {Route.POSITIONS}:
            if self._takes_past and Route.PROMPT not in routes:
                scenarios += self._stepwise(self._room, self.signature.fixed("tokens") or CHUNK)
            else:
                scenarios += self._prompts(self._room)
        return scenarios if self.can_run(*scenarios) else None

    def is_cheap(self, scenario: Scenario) -> bool:
        return all(self._scores(step) <= 2 * CHEAP_SCORES for step in scenario.steps)

    def can_run(self, *scenarios: Scenario) -> bool:
        steps = [step for scenario in scenarios for step in scenario.steps if not step.skipped]
        if len(steps) > MOST_STEPS or sum(map(self._scores, steps)) > MOST_SCORES:
            return False
        needed = (
            BYTES_PER_SCORE * self._scores(step)
            + BYTES_PER_PAST_ELEMENT * step.size.batch * self._keys(step) * self.heads * self.head_dim
            for step in steps
        )
        most = max(needed, default=0)
        return most < 2**26 or most < available_memory()

    def without_skips(self, scenario: Scenario) -> Scenario | None:
        """Return a scenario that runs every token, for a file whose past cannot be made up."""
        each = self.signature.fixed("tokens") or (1 if self.signature.recycles_cache else CHUNK)
        steps = []
        for step in scenario.steps:
            starts = range(step.past, step.total, each) if step.skipped else ()
            steps += [_part(step, start, min(start + each, step.total)) for start in starts] or [step]
        result = replace(scenario, steps=tuple(steps))
        return result if not self.signature.needs_full_past and self.can_run(result) else None

    def short_skip(self) -> Scenario | None:
        """Return a short scenario that shows whether the file takes a past that was made up."""
        length = min(4 * FIRST_TOKENS * (self.signature.fixed("tokens") or 1), self._room)
        length = min(length, self.signature.slots or length)
        scenario = next(self._cached(length), None) if self._takes_past else None
        return scenario if scenario and any(step.skipped for step in scenario.steps) else None

    @property
    def _is_grid(self) -> bool:
        return self.signature.two_dimensional

    def _keys(self, step: Step) -> int:
        return self.signature.slots or step.total * self.signature.positions_per_token

    def _scores(self, step: Step) -> int:
        if step.skipped:
            return 0
        tokens = step.size.batch * step.size.tokens * self.signature.positions_per_token
        if not self.attends:
            return tokens * self.heads * self.head_dim
        return (
            tokens * self._keys(step) * (min(self.heads, MASK_COST) if self.has_few_queries else self.heads)
        )

    def _wide_batch(self) -> Iterator[Scenario]:
        size = self.signature.fitted(Size(4, (2, 2) if self._is_grid else None, MANY_ROWS))
        if size.batch == MANY_ROWS and size.longest_side <= self._room and not self.signature.needs_full_past:
            yield Scenario.of(size)

    def _steps_after_right_padding(self) -> Iterator[Scenario]:
        """An operator that is told each row's length puts the next token where that row's padding began."""
        signature = self.signature
        prompt = 4
        total = 6
        is_free = not (signature.fixed("batch") or signature.fixed("tokens") or signature.having(*COUNTERS))
        # The model's window would count the padding, which such a cache no longer holds.
        is_short = total <= min(self._room, self.window or total)
        if (
            is_free
            and is_short
            and signature.decodes
            and signature.pads == ("right",)
            and not signature.scatters_cache
        ):
            mask = (np.arange(total) < np.array([[1], [3], [prompt]])) | (np.arange(total) >= prompt)
            positions = np.stack([mask.cumsum(axis=1) - 1] * 3)
            spans = pairwise([0, *range(prompt, total + 1)])
            steps = (
                Step(Size(end - at, batch=3), positions[..., at:end], at, mask[:, :end]) for at, end in spans
            )
            yield Scenario("4 tokens, padded on the right, then 2 x 1 cached, batch 3", tuple(steps))

    def _across(self, route: Route, length: int) -> Iterator[Scenario]:
        if route is Route.POSITIONS and length <= self.count:
            yield from self._given(min(length + 3, self.count))
        elif route is Route.PAST and self._takes_past and length <= self._room:
            yield from self._cached(min(length + 3, self._room))
        elif route is Route.PROMPT and length <= (self.count if self._is_grid else self._room):
            for each in sorted(
                {min(length + 2, self.count if self._is_grid else self._room), length}, reverse=True
            ):
                yield from self._prompts(each)
            if "left" in self.signature.pads and length + SHORT < self._room and not self._is_grid:
                padded = self._sequence(TokenSequence([length + SHORT, 1], 2, "left"))
                if self.is_cheap(padded) and not self.signature.fixed("tokens"):
                    yield padded

    def _prompts(self, length: int, is_square: bool = False) -> Iterator[Scenario]:
        signature = self.signature
        if self._is_grid:
            other = length if is_square else min(3, self.count)
            sizes = {
                signature.fitted(Size(length * other, grid)): None
                for grid in ((length, other), (other, length))
            }
            yield from (Scenario.of(size) for size in sizes if size.longest_side >= length)
        elif not signature.fixed("tokens") and not signature.needs_full_past:
            # A ring takes no step that would write over its own first tokens.
            fits = length <= (signature.fixed("past") or length) or not signature.recycles_cache
            if fits:
                yield Scenario.of(signature.fitted(Size(length)))

    def _sequence(self, sequence: TokenSequence) -> Scenario:
        steps = sequence.steps(self.signature, self._room)
        return Scenario(sequence.label(steps), steps)

    def _given(self, end: int) -> Iterator[Scenario]:
        size = self.signature.fitted(Size(SHORT, (2, SHORT // 2) if self._is_grid else None))
        counts = [size.tokens] if self._is_grid or size.tokens > 1 else [1] * SHORT
        if (
            end > sum(counts)
            and not self._is_grid
            and not (self.threshold and self.signature.decodes and end > self.threshold)
        ):
            yield self._sequence(TokenSequence(counts, end=end))

    def _given_chunks(self) -> Iterator[Scenario]:
        """Each chunk starts with the last position of the one before, so that no shift goes unseen."""
        signature = self.signature
        size = signature.fitted(Size(CHUNK, (2, CHUNK // 2) if self._is_grid else None))
        each = size.tokens
        steps = 1 if size.tokens > 1 or not self._takes_past else min(CHUNK, self._room)
        span = each * steps
        for start in range(0, max(self.count - 1, 1), max(span - 1, 1)):
            positions = np.tile(np.arange(start, start + span).clip(max=self.count - 1), (3, size.batch, 1))
            parts = [Step(size, positions[..., at : at + each], at) for at in range(0, span, each)]
            yield Scenario("every position", tuple(parts))

    def _stepwise(self, length: int, each: int) -> Iterator[Scenario]:
        counts = [each] * (length // each)
        if length % each and not self.signature.fixed("tokens"):
            counts.append(length % each)
        if counts:
            yield from self._steps(counts, None)

    def _cached(self, length: int) -> Iterator[Scenario]:
        each = self.signature.fixed("tokens") or (1 if self.signature.recycles_cache else None)
        if each is None:
            first = [FIRST_TOKENS]
            last = list(LAST_STEPS)
        else:
            length = min(math.ceil(length / each), self._room // each) * each
            first = [each] * math.ceil(FIRST_TOKENS / each)
            last = [each] * (len(LAST_STEPS) if each == 1 else 2)
        middle = length - sum(first) - sum(last)
        if middle > 0:
            yield from self._steps([*first, middle, *last], skipped=len(first))
        else:
            yield from self._stepwise(length, each or 1)

    def _steps(self, counts: list[int], skipped: int | None) -> Iterator[Scenario]:
        size = self.signature.fitted(Size(1))
        starts = accumulate([0, *counts[:-1]])
        steps = tuple(
            Step(size.with_tokens(tokens), past=start, skipped=at == skipped)
            for at, (start, tokens) in enumerate(zip(starts, counts, strict=True))
        )
        yield Scenario(TokenSequence(counts).label(steps), steps)


def _part(step: Step, start: int, end: int) -> Step:
    positions = None if step.positions is None else step.positions[..., start - step.past : end - step.past]
    mask = None if step.mask is None else step.mask[:, :end]
    return Step(step.size.with_tokens(end - start), positions, start, mask)
