"""Makes the steps that take a RoPE's cos and sin tables through every position or grid in range.

A *mark* is a length at which a step must end, such as a threshold of the RoPE's frequencies.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from rope_export.core.position_range import IMAGE_SIDE
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.core.trial_sizes import TABLE_SQUARES
from rope_export.detect.tables.sampling import Sampler
from rope_export.detect.tables.survey import LONGEST_PROMPT, SHORT, WINDOW, Survey
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.sources.variant import Variant
from rope_export.verification.scenarios.sequences import TokenSequence

CHUNK = 2**14
# A step costs more the longer its past is: a little for its mask, and much if the file remakes its tables.
# With no more steps than these, the time of a sweep stays proportional to the range.
MOST_CACHED_STEPS = 256
MOST_REMAKING_STEPS = 8
SPARSE_TOKENS = 24
FAR_SAMPLES = 12
SPREAD_SIDES = 32
# The square with this side has a batch of two.
BATCHED_SIDE = 7
# These are labels of scenarios.
SPARSE = "near and far positions"
BY_INDEX = "padded on the left"
BY_COUNT = "padded on the left, counting real tokens"


def grid_scenarios(signature: Signature, count: int, fixed: Size | None) -> list[Scenario]:
    """Return squares, tall and wide grids, and odd images, with up to `count` patches along a side.

    A file that takes only one grid gets that alone. `fixed` is that grid, if its inputs do not show it.
    """
    if fixed:
        return [Scenario.of(fixed)]

    spread_sides = np.geomspace(1, count, SPREAD_SIDES).round().astype(int).tolist()
    sides = sorted({*range(1, min(count, IMAGE_SIDE) + 1), *spread_sides})
    square_sides = [min(side, count) for side in (*TABLE_SQUARES, IMAGE_SIDE)]
    short_side = min(count, 2)
    # A square goes first, since it shows the frequencies whichever way the sides are scaled.
    groups = {
        "square grids": [
            Size(side * side, (side, side), batch=2 if side == BATCHED_SIDE else 1) for side in square_sides
        ],
        "heights": [Size(side * short_side, (side, short_side)) for side in sides],
        "widths": [Size(side * short_side, (short_side, side)) for side in sides],
        "sides that are no multiple of the patch": _odd_images(signature.patch_size, count),
    }
    if signature.fixed("height") and signature.fixed("width"):
        size = signature.fitted(groups["heights"][0])
        groups = {str(size): [size]}

    scenarios = []
    for label, sizes in groups.items():
        distinct_sizes = dict.fromkeys(map(signature.fitted, sizes))
        if distinct_sizes:
            scenarios.append(Scenario(label, tuple(map(Step, distinct_sizes))))
    return scenarios


def _odd_images(patch: int, count: int) -> list[Size]:
    """Return sizes with pixels left over past the last whole patch."""
    if patch <= 1:
        return []
    sizes = []
    for height, width in ((min(count, 5), min(count, 8)), (min(count, 14), min(count, 9))):
        for remainder in ((patch - 1, patch // 2), (1, patch - 1)):
            sizes.append(Size(height * width, (height, width), remainder=remainder))
    return sizes


def sequence_scenarios(sampler: Sampler, variant: Variant, count: int) -> Iterator[Scenario]:
    """Yield prompts, cached steps, given positions and padding, which together cover `count` positions.

    Lengths ascend, so that the first step to fail holds the first position that is wrong.
    """
    signature = sampler.signature
    rope = variant.rope
    one_row = signature.fitted(Size(1))
    two_rows = signature.fitted(Size(1, batch=2))
    if signature.needs_full_past and not signature.takes_positions:
        yield Scenario("its one step", (Step(one_row, past=signature.fixed("past") or 0),))
        return

    marks = [SHORT, SHORT**2, WINDOW]
    if threshold := rope.schedule.threshold:
        marks += [threshold - 1, threshold, threshold + 1, 2 * threshold]
    # A sequence can have this many tokens.
    room = 0 if rope.two_dimensional else min(count, signature.capacity or count)

    # The prompts and the cached steps reach this many positions.
    covered = 0
    if room and not signature.needs_full_past:
        lengths = _prompt_lengths(sampler, marks, room)
        sizes = [(two_rows if length <= SHORT else one_row).with_tokens(length) for length in lengths]
        yield Scenario("prompts", tuple(map(Step, sizes)))
        covered = max(lengths)

        if sampler.continues:
            ends = _ends([*marks, *range(0, room, _cached_chunk(sampler, room))], room)
            steps = [
                Step(one_row.with_tokens(end - start), past=start) for start, end in pairwise([0, *ends])
            ]
            steps += [Step(two_rows.with_tokens(1), past=end - 1) for end in _ends([2, 3, *marks], room)]
            yield Scenario("cached steps", tuple(steps))
            covered = room

    if signature.takes_positions:
        yield from _given_positions(sampler, variant, marks, covered, count)
    if Role.MASK in sampler.roles and "left" in signature.pads and room > 2:
        yield from _padded(signature, room)


def _cached_chunk(sampler: Sampler, room: int) -> int:
    """Return the tokens in each step of a sequence that has `room` of them."""
    most_steps = MOST_REMAKING_STEPS if sampler.remakes_tables else MOST_CACHED_STEPS
    return CHUNK * math.ceil(room / (CHUNK * most_steps))


def _prompt_lengths(sampler: Sampler, marks: Sequence[int], room: int) -> list[int]:
    signature = sampler.signature
    if fixed_tokens := signature.fixed("tokens"):
        return [fixed_tokens]

    longest = room
    if sampler.continues or signature.takes_positions:
        # Cached steps or given positions reach the rest.
        longest = min(longest, LONGEST_PROMPT)
    if signature.recycles_cache:
        longest = min(longest, signature.fixed("past") or longest)
    # The cause of a fault is sought in the first prompt that shows it, which should not be the longest.
    return [*_ends([*marks, LONGEST_PROMPT], longest), 1]


def far_scenario(sampler: Sampler, first: int, count: int) -> Scenario | None:
    """Sample the positions from `first` up to `count`, if that needs no prompt so long."""
    if count <= first or not (sampler.continues or Role.POSITIONS in sampler.roles):
        return None
    lengths = np.geomspace(first + SHORT, count, FAR_SAMPLES).round().astype(int).tolist()
    return Scenario("far positions", tuple(Survey(sampler).step_to(length, SHORT) for length in lengths))


def _ends(marks: Sequence[int], count: int) -> list[int]:
    """Return the marks between 0 and `count` in order, and then `count`."""
    return sorted({count, *(mark for mark in marks if 0 < mark < count)})


def _given_positions(
    sampler: Sampler, variant: Variant, marks: list[int], covered: int, count: int
) -> Iterator[Scenario]:
    """Yield steps that give their positions, for all that the first `covered` positions have not shown.

    They are shuffled on each row and axis. A step keeps its largest, which some files take from its length.
    """
    signature = sampler.signature
    rope = variant.rope
    random = np.random.default_rng(0)
    size = signature.fitted(Size(1, batch=1 if rope.two_dimensional else 2))

    def shuffled(start: int, end: int) -> Step:
        batch = size.batch if end - start <= SHORT else signature.fitted(Size(1)).batch
        positions = np.tile(np.arange(start, end), (3, batch, 1))
        if rope.axis_count > 1 or end <= SHORT:
            positions = random.permuted(positions, axis=-1)

        past = 0
        if sampler.continues:
            if start > 0 and end <= covered:
                past = start
            elif start == 0 and end < covered and signature.attends_by_length:
                # GroupQueryAttention heeds only the first position of a prompt, so this step gets a past.
                past = 1
        return Step(replace(size, tokens=end - start, batch=batch), positions, past)

    steps = []
    for start, end in pairwise([0, *_ends([*marks, *range(0, count, CHUNK), covered], count)]):
        if start == 0 or rope.axis_count > 1 or end > covered:
            steps.append(shuffled(start, end))
    yield Scenario("given positions", tuple(steps))

    # A decoder is free to take its threshold from the length of its sequence.
    if not (rope.schedule.threshold and sampler.continues) and count > SPARSE_TOKENS:
        ends = [end for end in _ends(marks, count) if end > SPARSE_TOKENS]
        yield Scenario(SPARSE, tuple(_sparse_step(size, end) for end in ends))


def _sparse_step(size: Size, end: int) -> Step:
    """Return a step whose few positions are spread from 0 to just before `end`."""
    positions = np.geomspace(1, end, SPARSE_TOKENS).round().astype(np.int64) - 1
    return Step(size.with_tokens(SPARSE_TOKENS), np.tile(positions, (3, size.batch, 1)))


def _padded(signature: Signature, room: int) -> Iterator[Scenario]:
    """Yield a prompt that is padded on the left, with each way to number its tokens.

    A file with no positions input may count all tokens or the real ones, if it always does the same.
    """
    tokens = min(7, room - 1)
    counts = [tokens, 1] if signature.decodes else [tokens]
    steps = TokenSequence(counts, batch=3, padding="left").steps(signature, room)
    if not signature.takes_positions:
        yield Scenario(BY_INDEX, steps)

    counting_steps = []
    for step in steps:
        positions = (step.real_tokens.cumsum(-1) - 1).clip(0)[:, step.past :]
        counting_steps.append(replace(step, positions=np.stack([positions] * 3)))
    yield Scenario(BY_COUNT, tuple(counting_steps))
