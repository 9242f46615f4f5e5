"""Surveys a site's tables along a sequence: their frequencies, where those change, and where they end."""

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
# A fit looks at no more tokens than this.
WINDOW = 4096
# A step is cut to this many tokens where it would otherwise need more runs than this.
FEW_RUNS = 64
LONGEST_PROMPT = 2**17
SAMPLES_PAST_THE_END = 12


def flattened(samples: list[Sample], axes: int) -> tuple[Floats, np.ndarray]:
    """Return the positions, `[axes, tokens]`, and phasors, `[tokens, pairs]`, of the batch's first row."""
    coordinates = np.concatenate([sample.step.positions_on(axes)[:, 0] for sample in samples], axis=1)
    phasors = np.concatenate([sample.phasors[0] for sample in samples])
    return coordinates.astype(np.float64), phasors


@dataclass(frozen=True)
class Survey:
    """Asks about one site's tables at chosen sequence lengths."""

    sampler: Sampler
    # Whether a length is reached after a past, where the file can have one, or in a prompt.
    cached: bool = True

    def step_to(self, length: int, tokens: int) -> Step:
        """Return a step that ends at `length`, and has that many tokens if it need not have more."""
        sampler = self.sampler
        signature = sampler.signature
        if sampler.runs_needed(tokens) > FEW_RUNS:
            tokens = FEW_RUNS
        tokens = min(tokens, length)
        size = signature.fitted(Size(1))
        has_fixed_tokens = bool(signature.fixed("tokens"))
        has_room = length <= (signature.capacity or length)

        # The length is reached after a past, or else by given positions, or else by one whole prompt.
        prompt_is_unfit = has_fixed_tokens or length > LONGEST_PROMPT or not has_room
        if sampler.continues and (self.cached or prompt_is_unfit) and has_room:
            return Step(size.with_tokens(tokens), past=length - tokens)
        if Role.POSITIONS in sampler.roles and prompt_is_unfit:
            positions = np.tile(np.arange(length - tokens, length), (3, size.batch, 1))
            return Step(size.with_tokens(tokens), positions)
        return Step(size.with_tokens(length))

    def samples(self, length: int, tokens: int) -> list[Sample]:
        return list(self.sampler.samples(self.step_to(length, tokens)))

    def fit_at(self, length: int) -> Fit | None:
        """Return the fixed frequencies that give the tables of a step which ends at `length`, if any do."""
        # A cached step leaves at least one token for its past.
        most_tokens = length - 1 if self.cached else length
        try:
            samples = self.samples(length, min(WINDOW, most_tokens))
        except (RunError, NotRunError):
            return None
        if not samples:
            return None

        coordinates, phasors = flattened(samples, 1)
        fitted = fit(coordinates, phasors, self.sampler.allowance)
        if fitted and fitted.explains(coordinates, phasors).all():
            return fitted
        return None

    def first_fit(self, count: int) -> Fit | None:
        """Return the fit of short sequences, measured over the longest for which it holds, up to `count`."""
        best = None
        for length in sorted({min(length, count) for length in (4, SHORT, SHORT**2, WINDOW)}):
            fitted = self.fit_at(length)
            if fitted is None or (best and not best.agrees_with(fitted.frequencies)):
                break
            best = fitted

        if best is None and not self.cached:
            # A rotation in the branch for cached steps has no prompts.
            return Survey(self.sampler, cached=True).first_fit(count)
        return best

    def reach(self, count: int) -> int:
        """Return how many of the first `count` positions the tables have."""

        def has_last_row(length: int) -> bool:
            try:
                return all(np.isfinite(sample.phasors[:, -1]).all() for sample in self.samples(length, 1))
            except RunError:
                return False

        return _longest(has_last_row, count)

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
        straddling = self.step_to(first + 1, 2)
        return all(self.sampler.refuses(step) for step in [straddling, *steps])

    def steady_length(self, fitted: Fit, count: int) -> int:
        """Return the longest length, up to `count`, at which the last token still follows the fit."""

        def explains_last_token(sample: Sample) -> bool:
            coordinates = sample.step.positions_on(1)[:, 0, -1:].astype(np.float64)
            return bool(fitted.explains(coordinates, sample.phasors[0, -1:]).all())

        def follows(length: int) -> bool:
            try:
                samples = self.samples(length, 1)
            except RunError:
                return False
            return all(map(explains_last_token, samples))

        return _longest(follows, count)


def _longest(holds: Callable[[int], bool], count: int) -> int:
    """Return the longest length up to `count` for which `holds` is true, given that it stays false after."""
    # Short lengths go first, since they are cheap.
    low = 0
    high = min(SHORT, count)
    while holds(high):
        if high == count:
            return count
        low = high
        high = min(4 * high + 1, count)

    first_failure = bisect.bisect_left(range(high), True, lo=low + 1, key=lambda length: not holds(length))
    return first_failure - 1
