"""Plans the scenarios for a layer: the usual ones, both sides of each boundary, and the longest cheap ones.

A *boundary* is a length past which a layer may behave in another way. A *route* is a way to reach it: with a
long prompt, with a long past, or with positions that are given.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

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
# A step that needs fewer bytes is run without asking how much memory is free.
SURELY_FREE_BYTES = 2**26


@dataclass(frozen=True)
class Need:
    """One of these scenarios must run, or else `what` is not covered."""

    what: str
    scenarios: Sequence[Scenario]
    is_optional: bool = False


@dataclass(frozen=True)
class Planner:
    """Makes the scenarios that one layer of a file can take, and knows what they cost."""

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
        """The most tokens that a sequence can have."""
        return min(self.count // self.signature.positions_per_token, self.signature.capacity or self.count)

    @property
    def _longest_side(self) -> int:
        """The most patches along a side of a grid, or the most tokens in a sequence."""
        return self.count if self._is_grid else self._room

    @property
    def _takes_past(self) -> bool:
        return self.signature.decodes and not self.signature.needs_full_past

    def usual(self) -> list[Scenario]:
        """Return the short scenarios that every layer gets. The first has several tokens, to show the scores.

        Raises:
            NotRunError: The file takes no size within the range.
        """
        signature = self.signature
        if self.fixed_grid:
            return [Scenario.of(self.fixed_grid)]

        reach = Reach(self._usual_length() - 1, long_inputs=False, takes_positions=not signature.is_resampled)
        whole_model = model_scenarios(signature, signature.two_dimensional, [], reach)
        # Invalid inputs are refused ahead of the layer.
        candidates = [scenario for scenario in whole_model if not scenario.invalid]
        if not candidates:
            raise NotRunError("the file takes no size within the range")
        affordable = [
            scenario for scenario in candidates if self.is_cheap(scenario) or signature.fixed("tokens")
        ]
        scenarios = affordable or candidates[:1]

        with_several_tokens = [scenario for scenario in scenarios if scenario.steps[-1].total > 2]
        first = with_several_tokens[0] if with_several_tokens else scenarios[0]
        others = [scenario for scenario in scenarios if scenario is not first]
        return [first, *others, *self._wide_batch(), *self._steps_after_right_padding(), *self._two_images()]

    def _two_images(self) -> Iterator[Scenario]:
        """Yield a step in which a tower must keep the patches of two images apart."""
        if self.signature.takes_several_images:
            merge = self.signature.merge
            grid = (4 * merge, 3 * merge)
            yield Scenario("two images", (Step(Size(math.prod(grid), grid), images=2),))

    def _usual_length(self) -> int:
        """Return the number of positions that the usual scenarios stay within."""
        signature = self.signature
        length = min(self.count // signature.positions_per_token, FARTHEST)
        if self.threshold and signature.decodes:
            # A decoder may take the threshold from its length, and not from the positions that it is given.
            length = min(length, max(self.threshold, 2 * SHORT))

        # One step of a file with fixed sizes may be longer than either.
        full_past = signature.least_past
        return max(length, full_past + (signature.fixed("tokens") or 0))

    def requires(self, scenario: Scenario, usual: Sequence[Scenario]) -> bool:
        """Tell whether one of the usual scenarios must run. A vision model need not take every grid."""
        return not self._is_grid or scenario is usual[0] or scenario.steps[0].images > 1

    def longest(self) -> Iterator[Scenario]:
        """Yield the longest prompt and the longest past that are cheap."""
        tokens = math.isqrt(CHEAP_SCORES // self.heads) if self.attends else LEAST_FAR_PAST
        side = math.isqrt(tokens) if self._is_grid else tokens
        yield from self._prompts(min(side, self._longest_side), is_square=True)
        if not self._takes_past:
            return

        past = max(CHEAP_PAST // (self.heads * self.head_dim), LEAST_FAR_PAST)
        yield from self._cached(min(past, self._room))

        slots = self.signature.slots
        if self.signature.recycles_cache and slots and slots <= CHUNK:
            # Every slot is really written, since the order in which a ring fills them is its own affair.
            two_laps = min(2 * slots + SHORT, self._room)
            yield from self._stepwise(two_laps, self.signature.fixed("tokens") or 1)

    def around(self, boundary: Boundary, needs_prompt: bool = False) -> list[Need]:
        """Return what must be run to see both sides of a boundary.

        That is nothing if it lies out of range, or the usual scenarios have both its sides. Any route that
        runs will do, unless `needs_prompt`: a file may treat a prompt otherwise than a step.
        """
        by_route: dict[Route, list[Scenario]] = {}
        for route, length in boundary.lengths:
            if length > SHORT or (length > 1 and boundary.is_point):
                by_route[route] = list(self._across(route, length))
                if boundary.repeats:
                    by_route[route] += self._across(route, 2 * length)

        longest = max((length for _, length in boundary.lengths), default=0)
        by_positions = Route.POSITIONS in by_route
        # A boundary at the very end of the range has no other side.
        is_optional = longest >= self._longest_side and not by_positions
        prompts = by_route.pop(Route.PROMPT, []) if needs_prompt and not by_positions else []
        others = [scenario for scenarios in by_route.values() for scenario in scenarios]

        needs = []
        if others:
            needs.append(Need(f"both sides of {longest:,} tokens", others, is_optional))
        if prompts:
            needs.append(Need(f"a prompt past {longest:,} tokens", prompts, is_optional))
        return needs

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
        """Tell whether these scenarios together stay within the limits on time and memory."""
        steps = [step for scenario in scenarios for step in scenario.steps if not step.skipped]
        if len(steps) > MOST_STEPS or sum(map(self._scores, steps)) > MOST_SCORES:
            return False
        needed = (
            BYTES_PER_SCORE * self._scores(step)
            + BYTES_PER_PAST_ELEMENT * step.size.batch * self._keys(step) * self.heads * self.head_dim
            for step in steps
        )
        most = max(needed, default=0)
        return most < SURELY_FREE_BYTES or most < available_memory()

    def without_skips(self, scenario: Scenario) -> Scenario | None:
        """Return a scenario that runs every token, for a file whose past cannot be made up.

        Return None if the file cannot run it, or it costs too much.
        """
        if self.signature.needs_full_past:
            return None
        step_tokens = self._forced_step_tokens or CHUNK
        steps = []
        for step in scenario.steps:
            starts = range(step.past, step.total, step_tokens)
            if step.skipped and starts:
                steps += [_part(step, start, min(start + step_tokens, step.total)) for start in starts]
            else:
                steps.append(step)
        whole = replace(scenario, steps=tuple(steps))
        return whole if self.can_run(whole) else None

    def short_skip(self) -> Scenario | None:
        """Return a short scenario that shows whether the file takes a past that was made up."""
        length = min(4 * FIRST_TOKENS * (self.signature.fixed("tokens") or 1), self._room)
        length = min(length, self.signature.slots or length)
        if self._takes_past:
            for scenario in self._cached(length):
                if any(step.skipped for step in scenario.steps):
                    return scenario
        return None

    @property
    def _forced_step_tokens(self) -> int | None:
        """The tokens that each cached step must have, if the file leaves no choice."""
        return self.signature.fixed("tokens") or (1 if self.signature.recycles_cache else None)

    @property
    def _is_grid(self) -> bool:
        return self.signature.two_dimensional

    def _keys(self, step: Step) -> int:
        return self.signature.slots or step.total * self.signature.positions_per_token

    def _scores(self, step: Step) -> int:
        """Return the cost of a step, as a number of attention scores."""
        if step.skipped:
            return 0
        tokens = step.size.batch * step.size.tokens * self.signature.positions_per_token
        if not self.attends:
            return tokens * self.heads * self.head_dim
        cost_per_key = min(self.heads, MASK_COST) if self.has_few_queries else self.heads
        return tokens * self._keys(step) * cost_per_key

    def _wide_batch(self) -> Iterator[Scenario]:
        size = self.signature.fitted(Size(4, (2, 2) if self._is_grid else None, MANY_ROWS))
        if size.batch == MANY_ROWS and size.longest_side <= self._room and not self.signature.needs_full_past:
            yield Scenario.of(size)

    def _steps_after_right_padding(self) -> Iterator[Scenario]:
        """Yield a prompt that is padded on the right with two steps after it, if the file takes only that.

        An operator that is told each row's length puts the next token where that row's padding began.
        """
        signature = self.signature
        prompt = 4
        total = 6
        if not signature.decodes or signature.pads != ("right",) or signature.scatters_cache:
            return
        if signature.fixed("batch") or signature.fixed("tokens") or signature.having(*COUNTERS):
            return
        # The model's window would count the padding, which such a cache no longer holds.
        if total > min(self._room, self.window or total):
            return

        indices = np.arange(total)
        real_prompt_tokens = np.array([[1], [3], [prompt]])
        mask = (indices < real_prompt_tokens) | (indices >= prompt)
        positions = np.stack([mask.cumsum(axis=1) - 1] * 3)
        steps = tuple(
            Step(Size(end - start, batch=3), positions[..., start:end], start, mask[:, :end])
            for start, end in pairwise([0, *range(prompt, total + 1)])
        )
        yield Scenario("4 tokens, padded on the right, then 2 x 1 cached, batch 3", steps)

    def _across(self, route: Route, length: int) -> Iterator[Scenario]:
        """Yield the scenarios that go a little past `length` by this route, as far as the range allows."""
        if route is Route.POSITIONS and length <= self.count:
            yield from self._given(min(length + 3, self.count))
        elif route is Route.PAST and self._takes_past and length <= self._room:
            yield from self._cached(min(length + 3, self._room))
        elif route is Route.PROMPT and length <= self._longest_side:
            beyond = min(length + 2, self._longest_side)
            if beyond > length:
                yield from self._prompts(beyond)
            yield from self._prompts(length)
            if "left" in self.signature.pads and length + SHORT < self._room and not self._is_grid:
                padded = self._sequence(TokenSequence([length + SHORT, 1], 2, "left"))
                if self.is_cheap(padded) and not self.signature.fixed("tokens"):
                    yield padded

    def _prompts(self, length: int, is_square: bool = False) -> Iterator[Scenario]:
        """Yield a prompt of this length, or a tall and a wide grid with such a side."""
        signature = self.signature
        if self._is_grid:
            other_side = length if is_square else min(3, self.count)
            grids = ((length, other_side), (other_side, length))
            sizes = dict.fromkeys(signature.fitted(Size(length * other_side, grid)) for grid in grids)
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
        """Yield a few tokens whose given positions stop just before `end`."""
        if self._is_grid:
            return
        # A decoder may take the threshold from its length, and not from the positions that it is given.
        if self.threshold and self.signature.decodes and end > self.threshold:
            return
        tokens = self.signature.fitted(Size(SHORT)).tokens
        counts = [tokens] if tokens > 1 else [1] * SHORT
        if end > sum(counts):
            yield self._sequence(TokenSequence(counts, end=end))

    def _given_chunks(self) -> Iterator[Scenario]:
        """Yield chunks of given positions that cover the range.

        Each chunk starts with the last position of the one before, so that no shift goes unseen.
        """
        size = self.signature.fitted(Size(CHUNK, (2, CHUNK // 2) if self._is_grid else None))
        step_count = 1 if size.tokens > 1 or not self._takes_past else min(CHUNK, self._room)
        span = size.tokens * step_count
        overlap = 1 if span > 1 else 0
        for start in range(0, max(self.count - overlap, 1), span - overlap):
            run = np.arange(start, start + span).clip(max=self.count - 1)
            positions = np.tile(run, (3, size.batch, 1))
            pasts = range(0, span, size.tokens)
            steps = tuple(Step(size, positions[..., past : past + size.tokens], past) for past in pasts)
            yield Scenario("every position", steps)

    def _stepwise(self, length: int, step_tokens: int) -> Iterator[Scenario]:
        """Yield a sequence in which every token is really run."""
        whole_steps, rest = divmod(length, step_tokens)
        counts = [step_tokens] * whole_steps
        if rest and not self.signature.fixed("tokens"):
            counts.append(rest)
        if counts:
            yield self._scenario_of(counts, skipped_index=None)

    def _cached(self, length: int) -> Iterator[Scenario]:
        """Yield a sequence whose first and last steps are run, and whose middle is skipped if it has one."""
        step_tokens = self._forced_step_tokens
        if step_tokens is None:
            first = [FIRST_TOKENS]
            last = list(LAST_STEPS)
        else:
            length = min(math.ceil(length / step_tokens), self._room // step_tokens) * step_tokens
            first = [step_tokens] * math.ceil(FIRST_TOKENS / step_tokens)
            last = [step_tokens] * (len(LAST_STEPS) if step_tokens == 1 else 2)
        middle = length - sum(first) - sum(last)
        if middle > 0:
            yield self._scenario_of([*first, middle, *last], skipped_index=len(first))
        else:
            yield from self._stepwise(length, step_tokens or 1)

    def _scenario_of(self, counts: list[int], skipped_index: int | None) -> Scenario:
        size = self.signature.fitted(Size(1))
        steps = []
        past = 0
        for index, tokens in enumerate(counts):
            steps.append(Step(size.with_tokens(tokens), past=past, skipped=index == skipped_index))
            past += tokens
        return Scenario(TokenSequence(counts).label(steps), tuple(steps))


def _part(step: Step, start: int, end: int) -> Step:
    """Return a step that runs the tokens of `step` from index `start` up to `end` of the sequence."""
    positions = None if step.positions is None else step.positions[..., start - step.past : end - step.past]
    mask = None if step.mask is None else step.mask[:, :end]
    return Step(step.size.with_tokens(end - start), positions, start, mask)
