"""Names the cause of a sample that is not the model's."""

from dataclasses import dataclass, replace

import numpy as np

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.schedules import Dynamic
from rope_export.detect.tables.fitting import Fit, fit
from rope_export.detect.tables.quantizers import too_narrow
from rope_export.detect.tables.sampling import Sample, Sampler
from rope_export.detect.tables.survey import SHORT, WINDOW, Survey
from rope_export.detect.tables.table import cone, narrow_angles
from rope_export.sources.variant import Variant
from rope_export.verdict import codes
from rope_export.verification.differences import Difference
from rope_export.verification.rope import positions
from rope_export.verification.rope.expectation import Expectation
from rope_export.verification.rope.settings import SLACK, told_apart

# An error past this is more than angles in half precision explain.
HALF_PRECISION_ROUNDINGS = 3
# Tables that are right up to this position were not made from such angles.
NARROW_ANGLES_SHOW_BY = 2**13


@dataclass(frozen=True)
class Failure:
    sample: Sample
    # The token with the lowest position of those that are wrong.
    row: int
    token: int


@dataclass(frozen=True)
class Cause:
    differences: list[Difference]
    # Where the cause is understood well enough to look past it.
    then: Expectation | None = None


class Diagnosis:
    def __init__(
        self, sampler: Sampler, variant: Variant, expected: Expectation, failure: Failure, count: int
    ) -> None:
        self._sampler = sampler
        self._variant = variant
        self._expected = expected
        self._count = count
        self._failure = failure
        self._sample = failure.sample
        self._step = failure.sample.step
        self._coordinates = expected.coordinates(self._step)
        self._wanted = expected.frequencies(self._step.length)
        row = min(failure.row, self._coordinates.shape[1] - 1)
        self._first = int(self._coordinates[:, row, failure.token].max()) - expected.shift
        self._survey = Survey(sampler, cached=self._step.past > 0)
        self._is_sequence = not variant.rope.two_dimensional

    def cause(self) -> Cause:
        for explain in (
            self._skew,
            self._clipped,
            self._rounded,
            self._amplitude,
            self._narrow_angles,
            self._stored_narrow_angles,
            self._frequencies,
            self._positions,
        ):
            if found := explain():
                return found
        return self._unexplained()

    def _told(
        self, code: codes.Code, text: str, then: Expectation | None = None, excusable: bool = False
    ) -> Cause:
        step = self._step
        where = (
            f"at {step.size.with_tokens(step.size.tokens - step.size.prefix)}"
            if step.size.grid
            else f"at position {self._first:,}"
        )
        if not step.size.grid and step.past:
            where += f", after a past of {step.past:,}"
        elif (
            code is codes.ROPE_THRESHOLD
            or (self._expected.rope.schedule.threshold or step.length) < step.length
        ):
            where += f", in a sequence of {step.length:,}"
        return Cause([Difference(code, f"{text}; they first differ {where}", excusable)], then)

    def _skew(self) -> Cause | None:
        sample = self._sample
        budgets = self._expected.errors(sample.phasors, self._coordinates, self._wanted)[1]
        if sample.second is None or not (np.abs(sample.phasors - sample.second) > 2 * budgets).any():
            return None
        if np.allclose(sample.phasors, sample.second.conj()):
            return self._told(
                codes.ROPE_PAIRING, "the file's two sine terms have the same sign, so it is no rotation"
            )
        text = (
            "the two channels of a pair turn by different angles: "
            "the file's tables are laid out for another pairing"
        )
        return self._told(codes.ROPE_PAIRING, text)

    def _clipped(self) -> Cause | None:
        tables = list(self._sampler.site.tables)
        # A range that holds the first tokens' entries says nothing about their frequencies.
        if self._first <= 1 or narrow_angles(cone(tables), self._sampler.probe):
            return None
        if (node := too_narrow(tables, self._sampler.probe)) is None:
            return None
        text = "the file's tables are quantized with ranges that were calibrated on too few positions"
        return Cause([replace(self._told(codes.ROPE_RANGE, text).differences[0], node=node)])

    def _rounded(self) -> Cause | None:
        phasors = self._sample.phasors
        errors, budgets = self._expected.errors(phasors, self._coordinates, self._wanted)
        for dtype in (each for each in (FP16, BF16) if each.roundoff > self._expected.allowance.relative):
            is_held = all(np.array_equal(x, x.astype(dtype.numpy)) for x in (phasors.real, phasors.imag))
            if is_held and (errors <= budgets + dtype.roundoff * self._expected.amplitudes).all():
                text = f"the file's cos and sin were rounded to {dtype.name}, and are stored in a wider type"
                return self._told(codes.ROPE_FREQUENCIES, text)
        return None

    def _amplitude(self) -> Cause | None:
        expected = self._expected
        sizes = np.abs(self._sample.phasors)
        typical = float(np.median(sizes))
        wanted = expected.rope.amplitude
        floor = expected.allowance.floor(max(typical, wanted))
        # Sizes that differ among themselves are no amplitude, but a symptom of something else.
        if (
            expected.own_amplitude
            or not 2 * floor > np.ptp(sizes)
            or np.abs(sizes - wanted).max() <= floor
            or not typical > 0
        ):
            return None
        text = f"the file's cos and sin are scaled by {typical:.6g}, and the model's by {wanted:.6g}"
        return self._told(
            codes.ROPE_AMPLITUDE, text, replace(expected, own_amplitude=typical), excusable=True
        )

    def _narrow_angles(self) -> Cause | None:
        if not (narrow := narrow_angles(cone(self._sampler.site.tables), self._sampler.probe)):
            return None
        kind, node = narrow
        if kind == "quantized":
            [difference] = self._told(
                codes.ROPE_POSITIONS, "the file quantizes its positions or angles"
            ).differences
        elif self._within_half_precision():
            [difference] = self._told(
                codes.FP16_ANGLES, f"the file holds its positions or angles in {kind}"
            ).differences
        else:
            return None
        return Cause([replace(difference, node=node)])

    def _stored_narrow_angles(self) -> Cause | None:
        """Ahead of the frequencies, since on a few tokens such angles also fit a theta near the model's."""
        expected = self._expected
        at = np.moveaxis(self._coordinates, 0, -1)[..., self._expected.axes]
        exact = at * self._wanted
        for dtype in (FP16, BF16):
            narrow = dtype.numpy
            for rounded in (exact.astype(narrow), at.astype(narrow) * self._wanted.astype(narrow)):
                restored = self._sample.phasors * np.exp(1j * (exact - rounded.astype(np.float64)))
                if expected.holds(restored, self._coordinates, self._wanted):
                    return self._made_from_angles_in(dtype.name)
        return None

    def _made_from_angles_in(self, kind: str) -> Cause:
        return self._told(codes.FP16_ANGLES, f"the file's tables were made from angles in {kind}")

    def _within_half_precision(self) -> str | None:
        errors, budgets = self._expected.errors(self._sample.phasors, self._coordinates, self._wanted)
        reach = np.abs(np.moveaxis(self._coordinates, 0, -1)[..., self._expected.axes]) + (
            not self._expected.rope.integer_positions
        )
        for dtype in (FP16, BF16):
            angles = reach * np.maximum(np.abs(self._wanted), dtype.smallest_normal)
            if (
                errors
                <= budgets + HALF_PRECISION_ROUNDINGS * dtype.roundoff * angles * self._expected.amplitudes
            ).all():
                return dtype.name
        return None

    def _fit(self) -> Fit | None:
        """Fixed frequencies that give the sample, measured as finely as the file lets them be."""
        sample = self._sample
        expected = self._expected
        shape = np.broadcast_shapes(self._coordinates.shape[1:], sample.phasors.shape[:2])
        real = (
            np.broadcast_to(self._step.real_tokens[: shape[0], -shape[1] :], shape)
            if self._step.mask is not None
            else np.ones(shape, bool)
        )
        coordinates = np.broadcast_to(self._coordinates, (len(self._coordinates), *shape))[:, real]
        phasors = np.broadcast_to(sample.phasors, (*shape, sample.phasors.shape[-1]))[real]
        candidates = [
            fit(coordinates, phasors, expected.allowance, expected.axes) if len(phasors) > 3 else None
        ]
        if self._is_sequence:
            longer = Survey(self._sampler, cached=False).first_fit(self._count)
            along_one_axis = (longer, self._survey.fit_at(self._step.length))
            candidates[:0] = [replace(each, axes=expected.axes) for each in along_one_axis if each]
        explaining = (
            candidate
            for candidate in candidates
            if candidate and candidate.explains(coordinates, phasors).all()
        )
        return max(explaining, key=lambda each: each.spans.min(), default=None)

    def _frequencies(self) -> Cause | None:
        found = self._fit()
        expected = self._expected
        wanted = self._wanted
        if found is None:
            return None
        slack = SLACK * np.abs(wanted)
        count = expected.rope.axis_count
        if found.agrees_with(wanted, slack) and not np.array_equal(found.axes, expected.axes):
            return self._told(codes.ROPE_POSITIONS, positions.axes_fault(found.axes, expected.axes, count))
        # A few noisy tokens fit any frequencies near the right ones. A long sequence does not.
        threshold = expected.rope.schedule.threshold
        length = min(self._count, max(WINDOW, self._step.length))
        length = min(length, threshold) if threshold and self._step.length <= threshold else length
        if found.agrees_with(wanted) and not (self._is_sequence and self._survey.fit_at(length)):
            return None
        if reordered := self._reordered(found):
            return reordered
        if self._is_sequence and (switch := self._threshold(found)):
            return switch
        return self._told(
            codes.ROPE_FREQUENCIES, told_apart(found, expected, self._variant, self._step.length)
        )

    def _reordered(self, found: Fit) -> Cause | None:
        """The model's frequencies, but the other way round or on other channels."""
        expected = self._expected
        wanted = self._wanted
        order = np.empty(len(wanted), int)
        order[np.lexsort((np.abs(found.frequencies), found.axes))] = np.lexsort(
            (np.abs(wanted), expected.axes)
        )
        in_place = found.agrees_with(np.copysign(wanted, found.frequencies), SLACK * np.abs(wanted))
        order = np.arange(len(wanted)) if in_place else order
        signs = np.where(found.frequencies * wanted[order] < 0, -1.0, 1.0)
        if np.ndim(expected.signs) or (in_place and (signs > 0).all()):
            return None
        if not found.agrees_with(signs * wanted[order], SLACK * np.abs(wanted[order])):
            return None
        text = (
            "the file turns its pairs the other way"
            if in_place
            else "the file has the model's frequencies on other channels"
        )
        return self._told(codes.ROPE_PAIRING, text, expected.reordered(order, signs), excusable=True)

    def _threshold(self, found: Fit) -> Cause | None:
        expected = self._expected
        schedule = self._expected.rope.schedule
        length = self._step.length
        if (short := Survey(self._sampler, cached=False).first_fit(self._count)) is None:
            return None
        wanted = schedule.threshold if (schedule.threshold or self._count) < self._count else None
        is_short = found.agrees_with(short.frequencies, short.uncertainty)
        if wanted is None and is_short:
            return None
        own = self._survey.steady_length(short, self._survey.reach(self._count))
        switches = (
            own < self._survey.reach(self._count)
            and self._survey.fit_at(min(2 * own, self._count)) is not None
        )
        if switches and own == wanted and not (is_short and length > own):
            return None
        verb = "grow" if isinstance(schedule, Dynamic) else "change"
        ours = f"{verb} past {own:,} tokens" if switches else f"never {verb}"
        theirs = f"{verb} past {wanted:,} tokens" if wanted else "never do"
        context = (
            "after a past, " if self._step.past and self._sampler.signature.fixed("tokens") is None else ""
        )
        if self._step.positions is not None and switches and own == wanted:
            return self._told(
                codes.ROPE_THRESHOLD,
                "the file goes by the number of tokens, and the model by the largest position",
            )
        cause = self._told(
            codes.ROPE_THRESHOLD, f"{context}the file's frequencies {ours}, and the model's {theirs}"
        )
        usual = (expected.frequencies(each) for each in (1, self._count))
        if not any(short.agrees_with(array, SLACK * np.abs(array)) for array in usual):
            text = told_apart(short, expected, self._variant, 1)
            cause.differences.extend(self._told(codes.ROPE_FREQUENCIES, text).differences)
        return cause

    def _positions(self) -> Cause | None:
        sample = self._sample
        expected = self._expected
        if text := positions.named_fault(sample, expected, self._first):
            return self._told(codes.ROPE_POSITIONS, text)
        if (given := positions.decoded(sample, expected)) is None:
            return None
        shifts = np.unique(given - self._coordinates)
        if not shifts.any() or (not np.array_equal(shifts, shifts.round()) and self._within_half_precision()):
            return None
        is_plain = self._is_sequence and not self._step.past and self._step.positions is None
        if is_plain and len(shifts) == 1 and not expected.shift and shifts[0].is_integer():
            return Cause([], replace(expected, shift=int(shifts[0])))
        failure = self._failure
        return self._told(
            codes.ROPE_POSITIONS, positions.token_fault(sample, expected, given, failure.row, failure.token)
        )

    def _unexplained(self) -> Cause:
        if self._first < NARROW_ANGLES_SHOW_BY and (kind := self._within_half_precision()):
            return self._made_from_angles_in(kind)
        errors, _ = self._expected.errors(self._sample.phasors, self._coordinates, self._wanted)
        worst = errors[self._failure.row, self._failure.token]
        # Where the first tokens are right, so are the frequencies.
        code = codes.ROPE_POSITIONS if self._first > SHORT or self._step.past else codes.ROPE_FREQUENCIES
        return self._told(
            code,
            f"the file's cos and sin are off by {worst.max():.2g} in pair {int(worst.argmax())}, "
            "in no usual way",
        )
