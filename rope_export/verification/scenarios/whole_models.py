"""Makes the scenarios for a whole model, from its file's signature and from where the model changes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rope_export.core.position_range import FP32_POSITIONS, MIN_SEQUENCE_POSITIONS
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.core.trial_sizes import WHOLE_MODEL, WHOLE_MODEL_LARGE
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.verification import remedies
from rope_export.verification.scenarios.sequences import TokenSequence, chunks, uneven_positions

# Where any position can be given, this many tokens stand for a sequence of any length.
FEW_TOKENS = 16
A_BRANCH = "A Python branch of the model"


@dataclass(frozen=True)
class Reach:
    """What is known of a model's range, and of the sizes at which it changes."""

    last_position: int | None = None
    # Whether nothing else vouches for that position, so that it must be reached whatever that costs.
    must_reach_last: bool = False
    thresholds: Sequence[int] = ()
    windows: Sequence[int] = ()
    # Lengths that the file's own constants mark.
    boundaries: Sequence[int] = ()
    # Sizes at which the trace's own assumptions fail.
    branches: Sequence[Size] = ()
    batched: bool = True
    takes_positions: bool = True
    takes_padding: bool = True
    # Whether there is a reference. Without one, long and irregular inputs would show nothing.
    compared: bool = True
    long_inputs: bool = True
    # Whether the reference says where the model does not run, so that odd images can be tried.
    odd_images: bool = False
    must_reach_thresholds: bool = True
    # Whether to try the first position past the file's own range, which must give an error or NaN.
    tries_guard: bool = False
    # On the user's own inputs.
    example: Scenario | None = None


def model_scenarios(signature: Signature, grid: bool, asked: Sequence[Size], reach: Reach) -> list[Scenario]:
    """Return the scenarios that a whole file is run in. Those with the same label are merged.

    Plain sizes come first and ascend, so that the first scenario to fail points to the cause.

    Args:
        signature: The file's inputs, which decide the sizes that it can take.
        grid: Whether the tokens are patches on a grid.
        asked: The sizes that the user named. They replace the usual ones.
        reach: What is known of the model.
    """
    maker = _Grids(signature, reach) if grid else _Sequences(signature, reach)
    candidates = [*maker.scenarios(asked), reach.example, _past_the_range(signature, reach)]
    candidates += _wrongly_padded(signature)

    scenarios: dict[str, Scenario] = {}
    for scenario in filter(None, candidates):
        first = scenarios.setdefault(scenario.label, scenario)
        scenarios[scenario.label] = replace(
            first,
            asked=first.asked or scenario.asked,
            covers=first.covers or scenario.covers,
            is_branch=first.is_branch or (scenario.is_branch and not first.covers),
        )
    return list(scenarios.values())


def step_at_given_position(signature: Signature, position: int) -> Step:
    """Return the smallest step that gives every token this position."""
    size = signature.fitted(Size(1, (1, 1) if signature.two_dimensional else None))
    past = signature.least_past
    return Step(size, np.full((3, size.batch, size.tokens), position), past)


def _past_the_range(signature: Signature, reach: Reach) -> Scenario | None:
    """Return a scenario one position past the file's own range, which the file must refuse."""
    if not (reach.tries_guard and signature.takes_positions and signature.having(Role.POSITIONS)):
        return None
    if signature.last_position is None:
        return None
    step = step_at_given_position(signature, signature.last_position + 1)
    return Scenario(f"position {signature.last_position + 1:,}, past the range", (step,), invalid=True)


def _wrongly_padded(signature: Signature) -> Iterator[Scenario]:
    """Yield the paddings that a count of the tokens cannot stand for, if the file claims to refuse them."""
    if not signature.refuses_left_padding or not signature.having(Role.MASK):
        return
    size = signature.fitted(Size(3))
    # Where the file fixes fewer than three tokens, a past makes up the rest.
    least = max(3 - size.tokens, 0)
    for where, past, padded in (("on the left", least, 0), ("inside", least, 1), ("after the prompt", 2, -1)):
        mask = np.ones((size.batch, past + size.tokens), bool)
        mask[:, padded] = False
        yield Scenario(f"padding {where}", (Step(size, past=past, mask=mask),), invalid=True)


class _Maker:
    """Holds the limits that grids and sequences share. Its subclasses yield None for what does not fit."""

    def __init__(self, signature: Signature, reach: Reach) -> None:
        self.signature = signature
        self.reach = reach
        lasts = [last for last in (reach.last_position, signature.last_position) if last is not None]
        # The positions in range, and the most tokens that a sequence can have.
        self.count = min(lasts) + 1 if lasts else math.inf
        self.room = min(self.count, signature.capacity or math.inf)
        self.takes_any_position = signature.takes_positions and reach.takes_positions
        self.tries_long_inputs = reach.compared and reach.long_inputs

    def usual_sizes(self, is_grid: bool) -> tuple[Size, ...]:
        large = WHOLE_MODEL_LARGE.of(is_grid) if self.tries_long_inputs else ()
        return WHOLE_MODEL.of(is_grid) + large


class _Grids(_Maker):
    def scenarios(self, asked: Sequence[Size]) -> Iterator[Scenario | None]:
        sizes = asked or self.usual_sizes(is_grid=True)
        plain = [self._of(size, remedies.SETTINGS, asked=bool(asked)) for size in sizes]
        plain += [self._of(size, remedies.BRANCH, A_BRANCH) for size in self.reach.branches]
        if self.reach.must_reach_last and self.count < math.inf and not self.takes_any_position:
            side = int(self.count)
            for grid in ((side, 2), (2, side)):
                plain.append(self._of(Size(2 * side, grid), remedies.FAR, f"A side of {side:,} patches"))
        yield from sorted(filter(None, plain), key=lambda scenario: scenario.steps[0].size.tokens)

        patch = self.signature.patch_size
        if self.reach.odd_images and not asked and patch > 1:
            yield self._of(Size(32, (4, 8), 2, remainder=(patch - 1, patch // 2)), remedies.REMAINDER)

        if self.reach.compared and self.takes_any_position:
            size = self.signature.fitted(WHOLE_MODEL.grids[1])
            count = int(min(self.count, FP32_POSITIONS))
            step = Step(size, uneven_positions(size.batch, size.tokens) % count)
            if self.reach.must_reach_last and step.positions is not None:
                step.positions[..., -1] = count - 1
            yield Scenario(f"{size}, uneven positions", (step,), suspect=remedies.POSITIONS)

    def _of(self, size: Size, suspect: str, covers: str = "", asked: bool = False) -> Scenario | None:
        """Return a scenario at the nearest size that the file takes, or None if that is out of range."""
        size = self.signature.fitted(size if self.reach.batched else replace(size, batch=1))
        if size.longest_side > self.count and not asked and not self.signature.static:
            return None
        return Scenario(
            str(size),
            (Step(size),),
            asked=asked,
            covers=covers,
            suspect=suspect,
            is_branch=covers == A_BRANCH,
        )


class _Sequences(_Maker):
    def scenarios(self, asked: Sequence[Size]) -> Iterator[Scenario | None]:
        sizes = asked or self.usual_sizes(is_grid=False)
        plain = [self._prompt(size, remedies.SETTINGS, asked=bool(asked)) for size in sizes]
        plain += [self._prompt(size, remedies.BRANCH, A_BRANCH) for size in self.reach.branches]
        yield from sorted(
            filter(None, [*plain, *self._at_thresholds()]), key=lambda scenario: scenario.length
        )
        yield self._to_the_end()
        yield from self._decoding()
        yield from self._past_windows()
        yield from self._past_boundaries()
        if self.reach.compared:
            yield from self._irregular()

    def _prompt(self, size: Size, suspect: str, covers: str = "", asked: bool = False) -> Scenario | None:
        """Return a prompt. For a decoder one more step follows, which reads the present."""
        tokens = size.tokens if asked or covers else int(min(size.tokens, self.room))
        counts = [tokens, 1] if self.signature.decodes and 1 < tokens < self.room else [tokens]
        return self._of(TokenSequence(counts, size.batch), suspect, covers, asked)

    def _at_thresholds(self) -> Iterator[Scenario | None]:
        """Yield sequences that end around each length at which the RoPE's frequencies change."""
        for threshold in self.reach.thresholds:
            for length, later_steps in self._ends_around(threshold):
                prompt = length - sum(later_steps)
                if prompt <= 0:
                    continue
                if self.takes_any_position and (prompt > FEW_TOKENS or self.signature.fixed("tokens")):
                    sequence = TokenSequence([FEW_TOKENS, *later_steps], batch=2, end=length)
                else:
                    prompt_steps = chunks(prompt) if self.signature.decodes else [prompt]
                    sequence = TokenSequence([*prompt_steps, *later_steps])

                scenario = self._of(sequence, remedies.THRESHOLD, f"The threshold of {threshold:,}")
                if scenario and not self.reach.must_reach_thresholds:
                    scenario = replace(scenario, covers="")
                yield scenario

    def _ends_around(self, threshold: int) -> list[tuple[int, list[int]]]:
        """Return the length that each sequence reaches, with the tokens of the steps after its prompt."""
        decodes = self.signature.decodes
        ends: list[tuple[int, list[int]]] = []
        beyond = int(min(2 * threshold, self.count if self.takes_any_position else self.room))
        if beyond > threshold:
            ends.append((beyond, [1] if decodes else []))
        if decodes:
            ends += [(threshold + 2, [1, 1, 1, 1]), (threshold + 4, [6, 1])]
        # A decoder's single steps find the threshold as exactly as three more long prompts would.
        if self.takes_any_position or not decodes:
            ends += [(length, []) for length in (threshold - 1, threshold, threshold + 1)]
        return ends

    def _to_the_end(self) -> Scenario | None:
        """Return a sequence that reaches the last position, if one must."""
        if not self.reach.must_reach_last or self.count == math.inf:
            return None
        if self.takes_any_position and self.count > FEW_TOKENS:
            sequence = TokenSequence([FEW_TOKENS], end=int(self.count))
            return self._of(sequence, remedies.FAR, f"Position {self.count - 1:,}")
        tokens = int(self.room)
        counts = chunks(tokens) if self.signature.decodes else [tokens]
        return self._of(TokenSequence(counts), remedies.FAR, f"Position {tokens - 1:,}")

    def _decoding(self) -> Iterator[Scenario | None]:
        """Yield sequences that read the cache, fill it, and go round it if it is a ring."""
        if self.signature.decodes:
            yield self._of(TokenSequence([5, 1, 1, 1], 2), remedies.CACHE)
            yield self._of(TokenSequence([5, 1, 4, 1, 1], 2), remedies.CACHE)
            yield self._of(TokenSequence([16, 16, 5, 1]), remedies.CACHE)
        if self.signature.decodes and self.signature.capacity:
            yield self._of(TokenSequence(chunks(int(self.room))), remedies.CACHE)

        slots = self.signature.slots
        if self.signature.recycles_cache and slots:
            # A ring may be wrong from its first slot that is used again, or from its second lap on.
            for tokens in (slots + 3, 2 * slots + 3):
                sequence = TokenSequence(chunks(int(min(tokens, self.room))))
                yield self._of(sequence, remedies.RECYCLING, f"The cache past its {slots:,} slots")

    def _past_windows(self) -> Iterator[Scenario | None]:
        for window in self.reach.windows:
            tokens = int(min(2 * window + FEW_TOKENS, self.room))
            if tokens > window:
                counts = [*chunks(tokens - 5), 4, 1] if self.signature.decodes and tokens > 5 else [tokens]
                yield self._of(TokenSequence(counts), remedies.WINDOW, f"The attention window of {window:,}")

    def _past_boundaries(self) -> Iterator[Scenario | None]:
        """Yield one sequence that goes past all the file's boundaries."""
        last = max((boundary for boundary in self.reach.boundaries if boundary < self.room), default=0)
        if last > WHOLE_MODEL_LARGE.lengths[0].tokens and self.tries_long_inputs:
            tokens = int(min(last + FEW_TOKENS, self.room))
            counts = [*chunks(tokens - 1), 1] if self.signature.decodes else [tokens]
            yield self._of(TokenSequence(counts), remedies.WINDOW, f"The file's boundary at {last:,}")

    def _irregular(self) -> Iterator[Scenario | None]:
        """Yield sequences with padding, with uneven positions, and with far positions."""
        signature = self.signature
        counts = [int(min(11, self.room - 2)), 1, 1] if signature.decodes else [int(min(11, self.room))]
        if self.reach.takes_padding and "left" in signature.pads:
            yield self._of(TokenSequence(counts, 3, "left"), remedies.MASK)
        if self.reach.takes_padding and "left" in signature.pads and self.takes_any_position:
            yield self._of(TokenSequence(counts, 3, "inside"), remedies.MASK)
        if self.reach.takes_padding and "right" in signature.pads:
            yield self._of(TokenSequence(counts[:1], 3, "right"), remedies.MASK)
        if self.takes_any_position:
            yield self._of(TokenSequence(counts, 3, spacing="uneven positions"), remedies.POSITIONS)
            count = int(min(self.count, FP32_POSITIONS) if self.count < math.inf else MIN_SEQUENCE_POSITIONS)
            for end in sorted({min(1000, count), count}):
                yield self._of(TokenSequence(counts, 2, end=end), remedies.FAR)
                yield self._of(
                    TokenSequence(counts, 2, spacing="near and far positions", end=end), remedies.FAR
                )

    def _of(
        self, sequence: TokenSequence, suspect: str, covers: str = "", asked: bool = False
    ) -> Scenario | None:
        """Return its scenario, or None if it is out of range or fixed sizes leave nothing of it."""
        signature = self.signature
        if min(sequence.counts) < 1:
            return None
        if not self.reach.batched:
            sequence = replace(sequence, batch=1)

        steps = sequence.steps(signature, math.inf if asked else self.room)
        scenario = Scenario(
            sequence.label(steps),
            steps,
            asked=asked,
            covers=covers,
            suspect=suspect,
            is_branch=covers == A_BRANCH,
        )
        if asked or (scenario.plain and not signature.decodes and signature.capacity):
            # A file of one fixed length runs at that length, which then covers nothing in particular.
            return None if covers else scenario

        total = steps[-1].total
        if scenario.length > self.count or total > (signature.capacity or total):
            return None
        # Such positions start with repeated zeros, as after padding. Only a threshold needs that.
        if sequence.end is not None and sequence.end <= total and not covers:
            return None
        if total < 2 and (sequence.padding or sequence.spacing):
            return None
        # One token a step that is padding has nothing to attend to, and a caller would not run it.
        if sequence.padding == "right" and len(steps) > 1:
            return None
        return scenario
