"""How a site's tables behave along a sequence: their frequencies, where those change, and where they end."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.scenarios import Step
from rope_export.core.schedules import Floats
from rope_export.core.sizes import Size
from rope_export.detect.tables.fitting import Fit, fit
from rope_export.detect.tables.sampling import Sample, Sampler
from rope_export.onnx_files.interface.signature import Role

SHORT = 16
WINDOW = 4096
# Where each token takes a run of its own.
FEW_RUNS = 64
LONGEST_PROMPT = 2**17
SAMPLES_PAST_THE_END = 12


def flattened(samples: list[Sample], axes: int) -> tuple[Floats, np.ndarray]:
    """`[axes, tokens]` and `[tokens, pairs]`, of the first row of the batch."""
    coordinates = np.concatenate([sample.step.positions_on(axes)[:, 0] for sample in samples], axis=1)
    return coordinates.astype(np.float64), np.concatenate([sample.phasors[0] for sample in samples])


@dataclass(frozen=True)
class Survey:
    sampler: Sampler
    # Whether a length is reached after a past, where the file can have one, or in a prompt.
    cached: bool = True

    def step_to(self, length: int, tokens: int) -> Step:
        """One that ends at `length`, and has that many tokens if it need not have more."""
        sampler = self.sampler
        signature = self.sampler.signature
        tokens = min(tokens if sampler.runs_needed(tokens) <= FEW_RUNS else FEW_RUNS, length)
        is_fixed = signature.fixed("tokens")
        is_free = Role.POSITIONS in sampler.roles
        has_room = length <= (signature.capacity or length)
        if sampler.continues and (self.cached or is_fixed) and has_room:
            return Step(signature.fitted(Size(1)).with_tokens(tokens), past=length - tokens)
        size = signature.fitted(Size(1))
        if is_free and (is_fixed or length > LONGEST_PROMPT or not has_room):
            return Step(
                size.with_tokens(tokens), np.tile(np.arange(length - tokens, length), (3, size.batch, 1))
            )
        return Step(size.with_tokens(length))

    def samples(self, length: int, tokens: int) -> list[Sample]:
        return list(self.sampler.samples(self.step_to(length, tokens)))

    def fit_at(self, length: int) -> Fit | None:
        """None unless fixed frequencies give the tables of a step that ends there."""
        try:
            samples = self.samples(length, min(WINDOW, length - self.cached))
        except (RunError, NotRunError):
            return None
        found = fit(*flattened(samples, 1), self.sampler.allowance) if samples else None
        return found if found and found.explains(*flattened(samples, 1)).all() else None

    def first_fit(self, count: int) -> Fit | None:
        """That of short sequences, measured over the longest for which it holds."""
        best = None
        for length in sorted({min(each, count) for each in (4, SHORT, SHORT**2, WINDOW)}):
            found = self.fit_at(length)
            if found is None or (best and not best.agrees_with(found.frequencies)):
                break
            best = found
        # A rotation in the branch for cached steps has no prompts.
        return best if best or self.cached else Survey(self.sampler).first_fit(count)

    def reach(self, count: int) -> int:
        """How many of the first `count` positions the tables have."""

        def has(length: int) -> bool:
            try:
                return all(np.isfinite(sample.phasors[:, -1]).all() for sample in self.samples(length, 1))
            except RunError:
                return False

        return _longest(has, count)

    def stops_from(self, first: int, count: int) -> bool:
        """Tell whether the tables give an error or NaN from position `first` on, sampled up to `count`.

        Raises:
            UnknownError, NotRunError: The tables could not be computed, which shows nothing.
        """
        if not (self.sampler.continues or Role.POSITIONS in self.sampler.roles):
            count = min(count, max(LONGEST_PROMPT, 2 * first))
        spread = np.geomspace(first + 1, max(count, first + 2), SAMPLES_PAST_THE_END).round().astype(int)
        steps = [self.step_to(length, 1) for length in sorted({first + 2, *spread.tolist()})]
        # A step that straddles the end may be served by broadcasting.
        return all(map(self.sampler.refuses, [self.step_to(first + 1, 2), *steps]))

    def steady_length(self, found: Fit, count: int) -> int:
        """The longest sequence whose last token still follows `found`."""

        def follows(length: int) -> bool:
            try:
                samples = self.samples(length, 1)
            except RunError:
                return False
            return all(
                found.explains(
                    sample.step.positions_on(1)[:, 0, -1:].astype(np.float64), sample.phasors[0, -1:]
                ).all()
                for sample in samples
            )

        return _longest(follows, count)


def _longest(holds: Callable[[int], bool], count: int) -> int:
    """Short lengths go first, since they are cheap."""
    low = 0
    high = min(SHORT, count)
    while holds(high):
        if high == count:
            return count
        low = high
        high = min(4 * high + 1, count)
    return bisect.bisect_left(range(high), True, low + 1, key=lambda length: not holds(length)) - 1
