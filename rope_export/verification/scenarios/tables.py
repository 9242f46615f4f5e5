"""The steps that take a site's tables through every position or grid in range."""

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
SPARSE_TOKENS = 24
FAR_SAMPLES = 12
SPARSE = "near and far positions"
BY_INDEX = "padded on the left"
BY_COUNT = "padded on the left, counting real tokens"


def grid_scenarios(signature: Signature, count: int, fixed: Size | None) -> list[Scenario]:
    """A square goes first, since it shows the frequencies whichever way the sides are scaled."""
    sides = sorted(
        {*range(1, min(count, IMAGE_SIDE) + 1), *np.geomspace(1, count, 32).round().astype(int).tolist()}
    )
    other = min(count, 2)
    patch = signature.patch_size
    groups = {
        "square grids": [
            Size(n * n, (n, n), 2 if n == 7 else 1)
            for n in (min(each, count) for each in (*TABLE_SQUARES, IMAGE_SIDE))
        ],
        "heights": [Size(n * other, (n, other)) for n in sides],
        "widths": [Size(n * other, (other, n)) for n in sides],
        "sides that are no multiple of the patch": [
            Size(height * width, (height, width), remainder=remainder)
            for height, width in ((min(count, 5), min(count, 8)), (min(count, 14), min(count, 9)))
            for remainder in ((patch - 1, patch // 2), (1, patch - 1))
            if patch > 1
        ],
    }
    if fixed or (signature.fixed("height") and signature.fixed("width")):
        size = fixed or signature.fitted(groups["heights"][0])
        groups = {str(size): [size]}
    fitted = {
        label: dict.fromkeys(sizes if fixed else map(signature.fitted, sizes))
        for label, sizes in groups.items()
    }
    return [Scenario(label, tuple(map(Step, sizes))) for label, sizes in fitted.items() if sizes]


def sequence_scenarios(sampler: Sampler, variant: Variant, count: int) -> Iterator[Scenario]:
    """Lengths ascend, so that the first step to fail holds the first position that is wrong."""
    signature = sampler.signature
    rope = variant.rope
    threshold = rope.schedule.threshold
    each = signature.fixed("tokens")
    one, two = (signature.fitted(Size(1, batch=batch)) for batch in (1, 2))
    near = [threshold - 1, threshold, threshold + 1, 2 * threshold] if threshold else []
    marks = [SHORT, SHORT**2, WINDOW, *near]
    room = 0 if rope.two_dimensional else min(count, signature.capacity or count)
    if signature.needs_full_past and not signature.takes_positions:
        yield Scenario("its one step", (Step(one, past=signature.fixed("past") or 0),))
        return
    longest = room if not (sampler.continues or signature.takes_positions) else min(room, LONGEST_PROMPT)
    if signature.recycles_cache:
        longest = min(longest, signature.fixed("past") or longest)
    lengths = [each] if each else [*_ends(marks, longest), 1]
    if room and not signature.needs_full_past:
        sizes = [(two if length <= SHORT else one).with_tokens(length) for length in lengths]
        yield Scenario("prompts", tuple(map(Step, sizes)))
    if room and sampler.continues and not signature.needs_full_past:
        ends = _ends([*marks, *range(0, room, CHUNK)], room)
        steps = [Step(one.with_tokens(end - start), past=start) for start, end in pairwise([0, *ends])]
        steps += [Step(two.with_tokens(1), past=end - 1) for end in _ends([2, 3, *marks], room)]
        yield Scenario("cached steps", tuple(steps))
    if signature.takes_positions:
        covered = (
            0 if signature.needs_full_past else room if sampler.continues else max(lengths) if room else 0
        )
        yield from _given_positions(sampler, variant, marks, covered, count)
    if Role.MASK in sampler.roles and "left" in signature.pads and room > 2:
        yield from _padded(signature, room)


def far_scenario(sampler: Sampler, first: int, count: int) -> Scenario | None:
    """Sample the positions from `first` up to `count`, if that needs no prompt so long."""
    if count <= first or not (sampler.continues or Role.POSITIONS in sampler.roles):
        return None
    lengths = np.geomspace(first + SHORT, count, FAR_SAMPLES).round().astype(int).tolist()
    return Scenario("far positions", tuple(Survey(sampler).step_to(length, SHORT) for length in lengths))


def _ends(marks: Sequence[int], count: int) -> list[int]:
    return sorted({count, *(mark for mark in marks if 0 < mark < count)})


def _given_positions(
    sampler: Sampler, variant: Variant, marks: list[int], covered: int, count: int
) -> Iterator[Scenario]:
    """Shuffled on each row and axis. They keep a step's largest, which some files take from its length."""
    signature = sampler.signature
    rope = variant.rope
    random = np.random.default_rng(0)
    size = signature.fitted(Size(1, batch=1 if rope.two_dimensional else 2))

    def shuffled(start: int, end: int) -> Step:
        batch = size.batch if end - start <= SHORT else signature.fitted(Size(1)).batch
        positions = np.tile(np.arange(start, end), (3, batch, 1))
        positions = random.permuted(positions, axis=-1) if rope.axis_count > 1 or end <= SHORT else positions
        # GroupQueryAttention heeds only the first position of a prompt.
        past = (
            max(start, signature.attends_by_length)
            if sampler.continues and end < covered + (start > 0)
            else 0
        )
        return Step(replace(size, tokens=end - start, batch=batch), positions, past)

    spans = pairwise([0, *_ends([*marks, *range(0, count, CHUNK), covered], count)])
    steps = [
        shuffled(start, end) for start, end in spans if not start or rope.axis_count > 1 or end > covered
    ]
    yield Scenario("given positions", tuple(steps))
    # A decoder is free to take its threshold from the length of its sequence.
    if not (rope.schedule.threshold and sampler.continues) and count > SPARSE_TOKENS:
        ends = [end for end in _ends(marks, count) if end > SPARSE_TOKENS]
        sparse = (np.geomspace(1, end, SPARSE_TOKENS).round().astype(np.int64) - 1 for end in ends)
        steps = [
            Step(size.with_tokens(SPARSE_TOKENS), np.tile(array, (3, size.batch, 1))) for array in sparse
        ]
        yield Scenario(SPARSE, tuple(steps))


def _padded(signature: Signature, room: int) -> Iterator[Scenario]:
    """A file with no positions input may count all tokens or the real ones, if it always does the same."""
    tokens = min(7, room - 1)
    steps = TokenSequence([tokens, 1] if signature.decodes else [tokens], 3, "left").steps(signature, room)
    if not signature.takes_positions:
        yield Scenario(BY_INDEX, steps)
    counted = ((step.real_tokens.cumsum(-1) - 1).clip(0)[:, step.past :] for step in steps)
    yield Scenario(
        BY_COUNT,
        tuple(
            replace(step, positions=np.stack([each] * 3)) for step, each in zip(steps, counted, strict=True)
        ),
    )
