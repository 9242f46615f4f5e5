"""Names the cause of a difference between a file's cos and sin and the model's.

A sample holds the file's tables at one step, as phasors: cos + i sin, for each token and pair of channels.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rope_export.core.dtypes import BF16, FP16
from rope_export.core.schedules import Dynamic, Floats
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
from rope_export.verification.rope.settings import SLACK, describe_frequency_difference

# An error past this is more than angles in half precision explain.
HALF_PRECISION_ROUNDINGS = 3
# Tables that are right up to this position were not made from such angles.
NARROW_ANGLES_SHOW_BY = 2**13
# Frequencies are fitted to a sample only if it has this many tokens.
FEWEST_TOKENS_TO_FIT = 4


@dataclass(frozen=True)
class Failure:
    """A sample that is not the model's, and where it first goes wrong."""

    sample: Sample
    # The token with the lowest position of those that are wrong.
    row: int
    token: int


@dataclass(frozen=True)
class Cause:
    differences: list[Difference]
    # What to expect from now on, if the cause is understood well enough to look past it.
    next_expectation: Expectation | None = None


class Diagnosis:
    """Tries the usual causes of a failure in turn. The method for each returns None unless it applies."""

    def __init__(
        self, sampler: Sampler, variant: Variant, expected: Expectation, failure: Failure, count: int
    ) -> None:
        """Prepare to explain `failure`, which was met in a sweep over `count` positions."""
        self._sampler = sampler
        self._variant = variant
        self._expected = expected
        self._count = count
        self._failure = failure
        self._sample = failure.sample
        self._step = failure.sample.step
        self._coordinates = expected.coordinates(self._step)
        self._model_frequencies = expected.frequencies(self._step.length)
        row = min(failure.row, self._coordinates.shape[1] - 1)
        self._first_wrong_position = int(self._coordinates[:, row, failure.token].max()) - expected.shift
        self._survey = Survey(sampler, cached=self._step.past > 0)
        self._is_sequence = not variant.rope.two_dimensional

    def cause(self) -> Cause:
        """Return the first cause that explains the failure."""
        for explain in (
            self._skewed_pairs,
            self._clipped_tables,
            self._rounded_tables,
            self._wrong_amplitude,
            self._narrow_angles,
            # This goes ahead of the frequencies: on a few tokens, such angles also fit a nearby theta.
            self._stored_narrow_angles,
            self._wrong_frequencies,
            self._wrong_positions,
        ):
            if cause := explain():
                return cause
        return self._unexplained()

    def _cause(self, code: codes.Code, text: str, node: ir.Node | None = None) -> Cause:
        """Return a cause that ends the sweep."""
        return Cause([self._difference(code, text, node=node)])

    def _difference(
        self, code: codes.Code, text: str, excusable: bool = False, node: ir.Node | None = None
    ) -> Difference:
        """Return a difference whose text goes on to say where the file and the model first differ."""
        step = self._step
        if step.size.grid:
            where = f"at {step.size.with_tokens(step.size.tokens - step.size.prefix)}"
        else:
            where = f"at position {self._first_wrong_position:,}"

        threshold = self._expected.rope.schedule.threshold
        if not step.size.grid and step.past:
            where += f", after a past of {step.past:,}"
        elif code is codes.ROPE_THRESHOLD or (threshold and step.length > threshold):
            where += f", in a sequence of {step.length:,}"
        return Difference(code, f"{text}; they first differ {where}", excusable, node)

    def _errors_and_budgets(self) -> tuple[Floats, Floats]:
        return self._expected.errors(self._sample.phasors, self._coordinates, self._model_frequencies)

    def _pair_positions(self) -> Floats:
        """Return the position that each pair turns by, as `[batch or 1, tokens, pairs]`."""
        return np.moveaxis(self._coordinates, 0, -1)[..., self._expected.axes]

    def _skewed_pairs(self) -> Cause | None:
        """Recognise pairs whose two channels turn by different angles."""
        sample = self._sample
        _, budgets = self._errors_and_budgets()
        if sample.second is None or not (np.abs(sample.phasors - sample.second) > 2 * budgets).any():
            return None

        if np.allclose(sample.phasors, sample.second.conj()):
            text = "the file's two sine terms have the same sign, so it is no rotation"
        else:
            text = (
                "the two channels of a pair turn by different angles: "
                "the file's tables are laid out for another pairing"
            )
        return self._cause(codes.ROPE_PAIRING, text)

    def _clipped_tables(self) -> Cause | None:
        """Recognise a quantizer whose range is too narrow for the tables."""
        tables = list(self._sampler.site.tables)
        # A range that holds the first tokens' entries says nothing about their frequencies.
        if self._first_wrong_position <= 1 or narrow_angles(cone(tables), self._sampler.probe):
            return None
        quantizer = too_narrow(tables, self._sampler.probe)
        if quantizer is None:
            return None
        text = "the file's tables are quantized with ranges that were calibrated on too few positions"
        return self._cause(codes.ROPE_RANGE, text, quantizer)

    def _rounded_tables(self) -> Cause | None:
        """Recognise cos and sin that went through half precision on their way to a wider type."""
        phasors = self._sample.phasors
        errors, budgets = self._errors_and_budgets()
        for dtype in (FP16, BF16):
            if dtype.roundoff <= self._expected.allowance.relative:
                continue
            fits_type = all(
                np.array_equal(table, table.astype(dtype.numpy)) for table in (phasors.real, phasors.imag)
            )
            if fits_type and (errors <= budgets + dtype.roundoff * self._expected.amplitudes).all():
                text = f"the file's cos and sin were rounded to {dtype.name}, and are stored in a wider type"
                return self._cause(codes.ROPE_FREQUENCIES, text)
        return None

    def _wrong_amplitude(self) -> Cause | None:
        """Recognise cos and sin that are all scaled by another factor than the model's."""
        expected = self._expected
        if expected.file_amplitude:
            return None

        magnitudes = np.abs(self._sample.phasors)
        file_amplitude = float(np.median(magnitudes))
        model_amplitude = expected.rope.amplitude
        floor = expected.allowance.floor(max(file_amplitude, model_amplitude))
        # Magnitudes that differ among themselves are no amplitude, but a symptom of something else.
        is_one_amplitude = np.ptp(magnitudes) < 2 * floor and file_amplitude > 0
        if not is_one_amplitude or np.abs(magnitudes - model_amplitude).max() <= floor:
            return None

        text = (
            f"the file's cos and sin are scaled by {file_amplitude:.6g}, "
            f"and the model's by {model_amplitude:.6g}"
        )
        difference = self._difference(codes.ROPE_AMPLITUDE, text, excusable=True)
        return Cause([difference], replace(expected, file_amplitude=file_amplitude))

    def _narrow_angles(self) -> Cause | None:
        """Recognise a node that holds the positions or angles quantized, or in half precision."""
        narrow = narrow_angles(cone(self._sampler.site.tables), self._sampler.probe)
        if not narrow:
            return None
        kind, node = narrow
        if kind == "quantized":
            return self._cause(codes.ROPE_POSITIONS, "the file quantizes its positions or angles", node)
        if self._half_type_that_explains():
            return self._cause(codes.FP16_ANGLES, f"the file holds its positions or angles in {kind}", node)
        return None

    def _stored_narrow_angles(self) -> Cause | None:
        """Recognise tables that are just the cos and sin of angles in half precision."""
        frequencies = self._model_frequencies
        pair_positions = self._pair_positions()
        exact = pair_positions * frequencies
        for dtype in (FP16, BF16):
            rounded_product = exact.astype(dtype.numpy)
            product_of_rounded = pair_positions.astype(dtype.numpy) * frequencies.astype(dtype.numpy)
            for rounded in (rounded_product, product_of_rounded):
                restored = self._sample.phasors * np.exp(1j * (exact - rounded.astype(np.float64)))
                if self._expected.holds(restored, self._coordinates, frequencies):
                    return self._made_from_angles_in(dtype.name)
        return None

    def _made_from_angles_in(self, type_name: str) -> Cause:
        return self._cause(codes.FP16_ANGLES, f"the file's tables were made from angles in {type_name}")

    def _half_type_that_explains(self) -> str | None:
        """Return the name of a half-precision type whose rounding of the angles covers every error."""
        errors, budgets = self._errors_and_budgets()
        distances = np.abs(self._pair_positions())
        if not self._expected.rope.integer_positions:
            distances = distances + 1

        for dtype in (FP16, BF16):
            angles = distances * np.maximum(np.abs(self._model_frequencies), dtype.smallest_normal)
            rounding = HALF_PRECISION_ROUNDINGS * dtype.roundoff * angles * self._expected.amplitudes
            if (errors <= budgets + rounding).all():
                return dtype.name
        return None

    def _unpadded_tokens(self) -> tuple[Floats, np.ndarray]:
        """Return the coordinates `[axes, tokens]` and phasors `[tokens, pairs]` of the real tokens."""
        phasors = self._sample.phasors
        shape = np.broadcast_shapes(self._coordinates.shape[1:], phasors.shape[:2])
        if self._step.mask is None:
            is_real = np.ones(shape, bool)
        else:
            is_real = np.broadcast_to(self._step.real_tokens[: shape[0], -shape[1] :], shape)

        coordinates = np.broadcast_to(self._coordinates, (len(self._coordinates), *shape))
        phasors = np.broadcast_to(phasors, (*shape, phasors.shape[-1]))
        return coordinates[:, is_real], phasors[is_real]

    def _fit_frequencies(self) -> Fit | None:
        """Return fixed frequencies that give the sample, measured as finely as the file lets them be."""
        expected = self._expected
        coordinates, phasors = self._unpadded_tokens()
        sample_fit = None
        if len(phasors) >= FEWEST_TOKENS_TO_FIT:
            sample_fit = fit(coordinates, phasors, expected.allowance, expected.axes)

        candidates = []
        if self._is_sequence:
            for sequence_fit in (self._short_sequence_fit(), self._survey.fit_at(self._step.length)):
                if sequence_fit:
                    candidates.append(replace(sequence_fit, axes=expected.axes))
        if sample_fit:
            candidates.append(sample_fit)

        explaining = [candidate for candidate in candidates if candidate.explains(coordinates, phasors).all()]
        return max(explaining, key=lambda candidate: candidate.spans.min(), default=None)

    def _short_sequence_fit(self) -> Fit | None:
        """Return the file's frequencies in short sequences, measured over the longest for which they hold."""
        return Survey(self._sampler, cached=False).first_fit(self._count)

    def _wrong_frequencies(self) -> Cause | None:
        """Recognise other frequencies than the model's, or the model's on other axes or channels."""
        fitted = self._fit_frequencies()
        if fitted is None:
            return None

        expected = self._expected
        if _is_near(fitted, self._model_frequencies) and not np.array_equal(fitted.axes, expected.axes):
            text = positions.axes_fault(fitted.axes, expected.axes, expected.rope.axis_count)
            return self._cause(codes.ROPE_POSITIONS, text)
        # A few noisy tokens fit any frequencies near the right ones. A long sequence does not.
        if fitted.agrees_with(self._model_frequencies) and not self._long_sequence_has_fit():
            return None

        if cause := self._reordered_pairs(fitted):
            return cause
        if self._is_sequence and (cause := self._wrong_threshold(fitted)):
            return cause
        text = describe_frequency_difference(fitted, expected, self._variant, self._step.length)
        return self._cause(codes.ROPE_FREQUENCIES, text)

    def _long_sequence_has_fit(self) -> bool:
        """Tell whether fixed frequencies give a long sequence on the step's side of the model's threshold."""
        if not self._is_sequence:
            return False
        length = min(self._count, max(WINDOW, self._step.length))
        threshold = self._expected.rope.schedule.threshold
        if threshold and self._step.length <= threshold:
            length = min(length, threshold)
        return self._survey.fit_at(length) is not None

    def _reordered_pairs(self, fitted: Fit) -> Cause | None:
        """Recognise the model's frequencies, but the other way round or on other channels."""
        expected = self._expected
        wanted = self._model_frequencies
        is_in_place = _is_near(fitted, np.copysign(wanted, fitted.frequencies))
        order = np.arange(len(wanted))
        if not is_in_place:
            # Pairs are matched by their rank in axis and speed.
            file_ranking = np.lexsort((np.abs(fitted.frequencies), fitted.axes))
            order[file_ranking] = np.lexsort((np.abs(wanted), expected.axes))
        signs = np.where(fitted.frequencies * wanted[order] < 0, -1.0, 1.0)

        was_reordered_before = np.ndim(expected.signs) > 0
        if was_reordered_before or (is_in_place and (signs > 0).all()):
            return None
        if not _is_near(fitted, signs * wanted[order]):
            return None

        if is_in_place:
            text = "the file turns its pairs the other way"
        else:
            text = "the file has the model's frequencies on other channels"
        difference = self._difference(codes.ROPE_PAIRING, text, excusable=True)
        return Cause([difference], expected.reordered(order, signs))

    def _wrong_threshold(self, fitted: Fit) -> Cause | None:
        """Recognise frequencies that change at another length than the model's, or on one side only."""
        short_fit = self._short_sequence_fit()
        if short_fit is None:
            return None

        model_threshold = self._expected.rope.schedule.threshold
        if not model_threshold or model_threshold >= self._count:
            model_threshold = None
        has_short_frequencies = fitted.agrees_with(short_fit.frequencies, short_fit.uncertainty)
        if model_threshold is None and has_short_frequencies:
            return None

        file_threshold = self._file_threshold(short_fit)
        if file_threshold is not None and file_threshold == model_threshold:
            has_failed_to_switch = has_short_frequencies and self._step.length > file_threshold
            if not has_failed_to_switch:
                return None
            if self._step.positions is not None:
                text = "the file goes by the number of tokens, and the model by the largest position"
                return self._cause(codes.ROPE_THRESHOLD, text)

        text = self._describe_thresholds(file_threshold, model_threshold)
        differences = [self._difference(codes.ROPE_THRESHOLD, text)]
        if not any(_is_near(short_fit, self._expected.frequencies(length)) for length in (1, self._count)):
            text = describe_frequency_difference(short_fit, self._expected, self._variant, 1)
            differences.append(self._difference(codes.ROPE_FREQUENCIES, text))
        return Cause(differences)

    def _file_threshold(self, short_fit: Fit) -> int | None:
        """Return the length past which the file switches to other frequencies, or None if it never does."""
        reach = self._survey.reach(self._count)
        steady_length = self._survey.steady_length(short_fit, reach)
        if steady_length < reach and self._survey.fit_at(min(2 * steady_length, self._count)) is not None:
            return steady_length
        return None

    def _describe_thresholds(self, file_threshold: int | None, model_threshold: int | None) -> str:
        verb = "grow" if isinstance(self._expected.rope.schedule, Dynamic) else "change"
        in_file = f"never {verb}" if file_threshold is None else f"{verb} past {file_threshold:,} tokens"
        in_model = "never do" if model_threshold is None else f"{verb} past {model_threshold:,} tokens"
        text = f"the file's frequencies {in_file}, and the model's {in_model}"
        if self._step.past and self._sampler.signature.fixed("tokens") is None:
            return f"after a past, {text}"
        return text

    def _wrong_positions(self) -> Cause | None:
        """Recognise the model's tables at other positions."""
        sample = self._sample
        expected = self._expected
        if text := positions.named_fault(sample, expected, self._first_wrong_position):
            return self._cause(codes.ROPE_POSITIONS, text)

        file_positions = positions.decode_positions(sample, expected)
        if file_positions is None:
            return None
        shifts = np.unique(file_positions - self._coordinates)
        if not shifts.any():
            return None
        are_whole_numbers = np.array_equal(shifts, shifts.round())
        if not are_whole_numbers and self._half_type_that_explains():
            return None

        # One shift of all positions may be harmless, so it is allowed for here and judged later.
        is_plain_prompt = self._is_sequence and not self._step.past and self._step.positions is None
        if is_plain_prompt and len(shifts) == 1 and not expected.shift and shifts[0].is_integer():
            return Cause([], replace(expected, shift=int(shifts[0])))
        text = positions.token_fault(sample, expected, file_positions, self._failure.row, self._failure.token)
        return self._cause(codes.ROPE_POSITIONS, text)

    def _unexplained(self) -> Cause:
        """Return the likeliest cause of a failure that none of the usual ones gives exactly."""
        if self._first_wrong_position < NARROW_ANGLES_SHOW_BY:
            type_name = self._half_type_that_explains()
            if type_name:
                return self._made_from_angles_in(type_name)

        errors, _ = self._errors_and_budgets()
        token_errors = errors[self._failure.row, self._failure.token]
        # Where the first tokens are right, so are the frequencies.
        first_tokens_are_right = self._first_wrong_position > SHORT or self._step.past
        code = codes.ROPE_POSITIONS if first_tokens_are_right else codes.ROPE_FREQUENCIES
        pair = int(token_errors.argmax())
        text = f"the file's cos and sin are off by {token_errors.max():.2g} in pair {pair}, in no usual way"
        return self._cause(code, text)


def _is_near(fitted: Fit, frequencies: Floats) -> bool:
    """Tell whether a fit has these frequencies, give or take their computation in fp32."""
    return fitted.agrees_with(frequencies, SLACK * np.abs(frequencies))
