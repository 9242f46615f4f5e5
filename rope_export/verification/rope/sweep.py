"""Sweeps the range of positions, and compares the tables of one site of a file with one RoPE of a model.

A site is a set of rotations that pair the same channels and turn them by the same angles. The profile is
the largest error by position, which a report plots.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Scenario, Step
from rope_export.core.sizes import Size
from rope_export.detect.tables.sampling import Sample, Sampler
from rope_export.detect.tables.survey import Survey
from rope_export.onnx_files.interface.signature import Role
from rope_export.runtimes.weightless.evaluator import UnknownError
from rope_export.sources.variant import Variant
from rope_export.system.stages import progress
from rope_export.verdict import codes
from rope_export.verdict.results import ProfilePoint
from rope_export.verification.differences import Difference
from rope_export.verification.file_range import SweepRange
from rope_export.verification.rope.causes import Diagnosis, Failure
from rope_export.verification.rope.expectation import Expectation
from rope_export.verification.running.cases import Case
from rope_export.verification.scenarios.tables import (
    BY_COUNT,
    BY_INDEX,
    SPARSE,
    far_scenario,
    grid_scenarios,
    sequence_scenarios,
)

MODELS_ROPE = "the model's RoPE"
# Rows that are compared at a time, so that their arrays stay in the cache.
BLOCK = 1024
# A scenario that needs more than twice this many runs of the file is not run.
MAX_RUNS = 2**17
# The profile has this many points to each doubling of the position.
POINTS_PER_OCTAVE = 2
# Past a fault, the profile is sampled at this many lengths, with this many tokens at each.
PROFILE_LENGTHS = 24
PROFILE_TOKENS = 16


class SiteComparison:
    """One site against one RoPE. Call `run`, and then read its differences, cases and profile."""

    def __init__(
        self, sampler: Sampler, variant: Variant, expected: Expectation, asked: SweepRange, grid: Size | None
    ) -> None:
        """Prepare to compare over the range `asked`. `grid` is that of a file that does not show its own."""
        self._sampler = sampler
        self._variant = variant
        self._grid = grid
        self.range = asked
        self.expected = expected
        self.differences = list[Difference]()
        self.cases = list[Case]()
        # How many positions the tables have, if they end inside the range.
        self.end: int | None = None
        # Whether the sweep went to its end, as it does past a difference that can be allowed for.
        self.is_finished = False
        self._profile: dict[int, ProfilePoint] = {}

    @property
    def profile(self) -> list[ProfilePoint]:
        return [point for _, point in sorted(self._profile.items())]

    @property
    def is_plain(self) -> bool:
        """Whether the tables are the model's just as they stand."""
        return not self.differences and not self.expected.shift

    def run(self) -> None:
        """Sweep the range, and record each difference.

        A difference that is understood is allowed for, and the sweep starts again to look past it.

        Raises:
            RunError: The file's tables cannot be computed, and not because they end.
        """
        signature = self._sampler.signature
        has_free_positions = Role.POSITIONS in self._sampler.roles and not signature.layout_inputs
        takes_grid = self._grid is not None or (signature.two_dimensional and not has_free_positions)
        while True:
            count = min(self.end or self.range.swept, self.range.swept)
            scenarios = self._scenarios(count, takes_grid)
            try:
                failure = self._sweep(scenarios)
            except RunError:
                # If the error only marks the end of the tables, the sweep starts again and stops there.
                if takes_grid or self.end or not self._find_end():
                    raise
                continue
            if failure is None:
                self.is_finished = True
                return

            surveyed = min(count, self._sampler.longest_sequence)
            with np.errstate(over="ignore", invalid="ignore"):  # A far position is tried in fp16.
                cause = Diagnosis(self._sampler, self._variant, self.expected, failure, surveyed).cause()
            self.differences += cause.differences
            if cause.next_expectation is None:
                self.cases[-1].reason = cause.differences[0].text
                if not takes_grid and not self.end:
                    self._find_end()
                    self._complete_profile()
                return
            self.expected = cause.next_expectation

    def _scenarios(self, count: int, takes_grid: bool) -> Sequence[Scenario]:
        if takes_grid:
            return grid_scenarios(self._sampler.signature, count, self._grid)
        scenarios = list(sequence_scenarios(self._sampler, self._variant, count))
        if far := far_scenario(self._sampler, count, self.end or self.range.sampled):
            scenarios.append(far)
        return scenarios

    def _find_end(self) -> bool:
        """Tell whether the tables end inside the range. If so, set `end`, and record any fault in that.

        Raises:
            RunError: It cannot be told.
        """
        survey = Survey(self._sampler)
        count = self.range.sampled
        if not (self._sampler.continues or Role.POSITIONS in self._sampler.roles):
            count = self.range.swept
        try:
            reach = survey.reach(count)
            if not 0 < reach < count:
                return False
            goes_on = reach >= self.range.needed and not survey.stops_from(reach, count)
        except NotRunError:
            return False

        self.end = reach
        if goes_on:
            text = f"the file's tables end at position {reach - 1:,}, and it gives numbers past that"
            self.differences.append(Difference(codes.ROPE_RANGE, text))
        elif self.end < self.range.needed:
            text = (
                f"the file's tables end at position {self.end - 1:,}, "
                f"and the range at {self.range.needed - 1:,}"
            )
            self.differences.append(Difference(codes.ROPE_RANGE, text))
        return True

    def _complete_profile(self) -> None:
        """Extend the profile to the end of the range, since the sweep stopped at the first fault."""
        survey = Survey(self._sampler, cached=self.cases[-1].steps[-1].past > 0)
        with suppress(RunError, NotRunError):  # The fault is recorded already, and this is only a plot.
            longest = self.end or self.range.swept
            lengths = np.geomspace(2, longest, PROFILE_LENGTHS).round().astype(int).tolist()
            takes_single_token = survey.step_to(lengths[-1], 1).size.tokens == 1
            if not takes_single_token:
                lengths = lengths[-1:]
            for length in lengths:
                for sample in survey.samples(length, PROFILE_TOKENS):
                    self._compare(sample, Case(""))

    def _sweep(self, scenarios: Sequence[Scenario]) -> Failure | None:
        """Compare the scenarios in order, and return the first failure.

        Raises:
            RunError: The file has no tables at some step.
        """
        self.cases = []
        self._profile = {}
        for number, scenario in enumerate(scenarios, start=1):
            # A file may number padded tokens in two ways. The second is tried if the first fails.
            if scenario.label == BY_COUNT and self.cases[-1].label == BY_INDEX:
                continue
            with progress("case", number, len(scenarios)):
                failure = self._run_case(scenario)
            if failure and scenario.label == BY_INDEX:
                self.cases.pop()
            elif failure:
                self.cases[-1].status = "failed"
                return failure
        return None

    def _run_case(self, scenario: Scenario) -> Failure | None:
        case = Case(scenario.label)
        self.cases.append(case)
        # Some files cut their tables to the length. They refuse far positions, and get none wrong.
        with case.recording_errors(may_refuse=lambda _: scenario.label == SPARSE):
            return self._play(scenario, case)
        if case.error and (case.status == "failed" or isinstance(case.error, UnknownError)):
            raise case.error
        return None

    def _play(self, scenario: Scenario, case: Case) -> Failure | None:
        """Compare the scenario's steps in order, and return the first failure."""
        sequence_steps = [step for step in scenario.steps if not step.size.grid]
        if sum(self._sampler.runs_needed(step.size.tokens) for step in sequence_steps) > 2 * MAX_RUNS:
            raise NotRunError(f"the file would need more than {2 * MAX_RUNS:,} steps")
        for step in sequence_steps:
            self._sampler.require_affordable(step)

        # The first of an unbroken run of steps that the file has refused.
        refused: Step | None = None
        longest = scenario.length
        for step in scenario.steps:
            try:
                with progress("length", step.length, longest):
                    failure = self._play_step(step, case)
                if failure:
                    return failure
                refused = None
            except UnknownError:
                raise
            except RunError:
                # A model may refuse some small grids. Its tables have ended if it refuses all from one on.
                if not step.size.grid or not any(tried.steps for tried in self.cases):
                    raise
                refused = refused or step

        if refused and scenario.label in ("heights", "widths"):
            self._report_grid_end(refused, scenario.label)
        return None

    def _play_step(self, step: Step, case: Case) -> Failure | None:
        for sample in self._sampler.samples(step):
            case.steps.append(sample.step)
            if failure := self._compare(sample, case):
                return failure
        return None

    def _report_grid_end(self, refused: Step, label: str) -> None:
        side = refused.size.longest_side - 1
        if side < self.range.needed:
            text = (
                f"the file's tables end at a {label.removesuffix('s')} of {side:,} patches, "
                f"and the range at {self.range.needed:,}"
            )
            self.differences.append(Difference(codes.ROPE_RANGE, text))

    def _compare(self, sample: Sample, case: Case) -> Failure | None:
        """Record the sample's errors, and return its failure at the lowest position, if it has one."""
        step = sample.step
        coordinates = self.expected.coordinates(step)
        frequencies = self.expected.frequencies(step.length)

        # Each block that fails gives the position, row and token at which it first does.
        wrong_tokens: list[tuple[float, int, int]] = []
        for start in range(0, step.size.tokens, BLOCK):
            block = slice(start, start + BLOCK)
            errors, budgets = self._block_errors(sample, block, coordinates[..., block], frequencies)
            with np.errstate(over="ignore"):
                shares = errors / budgets
            positions = np.broadcast_to(self._positions(step, coordinates, block), shares.shape[:2])
            _record_margin(case, positions, errors, budgets, shares)
            self._record_profile(positions, errors, budgets)

            is_wrong = shares.max(axis=-1) > 1
            if is_wrong.any():
                row, token = np.unravel_index(np.where(is_wrong, positions, np.inf).argmin(), is_wrong.shape)
                wrong_tokens.append((positions[row, token], int(row), start + int(token)))

        if not wrong_tokens:
            return None
        _, first_row, first_token = min(wrong_tokens)
        return Failure(sample, first_row, first_token)

    def _block_errors(
        self, sample: Sample, block: slice, coordinates: np.ndarray, frequencies: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors and budgets of a block of tokens. Padding has no error."""
        errors, budgets = self.expected.errors(sample.phasors[:, block], coordinates, frequencies)
        if sample.second is not None:
            second_errors, _ = self.expected.errors(sample.second[:, block], coordinates, frequencies)
            errors = np.maximum(errors, second_errors)

        step = sample.step
        if step.mask is not None:
            errors = np.where(step.mask[:, step.past :, None][:, block], errors, 0)
            budgets = np.broadcast_to(budgets, errors.shape)
        return errors, budgets

    def _positions(self, step: Step, coordinates: np.ndarray, block: slice) -> np.ndarray:
        """Return the positions of a block of tokens, as `[batch or 1, tokens]`.

        On a grid, that is the larger of a patch's row and column.
        """
        if step.size.grid is None:
            return coordinates[..., block].max(axis=0) - self.expected.shift
        patches = (np.arange(step.size.tokens)[block] - step.size.prefix).clip(0)
        return np.maximum(*np.divmod(patches, step.size.grid[1]))[None]

    def _record_profile(self, positions: np.ndarray, errors: np.ndarray, budgets: np.ndarray) -> None:
        bins = (POINTS_PER_OCTAVE * np.log2(positions + 1)).astype(int)
        token_errors = errors.max(axis=-1)
        token_budgets = budgets.max(axis=-1)
        for number in np.unique(bins).tolist():
            in_bin = bins == number
            before = self._profile.get(number, ProfilePoint(0, 0, 0))
            self._profile[number] = ProfilePoint(
                max(before.position, int(positions[in_bin].max())),
                max(before.error, float(token_errors[in_bin].max())),
                max(before.budget, float(token_budgets[in_bin].max())),
            )


def _record_margin(
    case: Case, positions: np.ndarray, errors: np.ndarray, budgets: np.ndarray, shares: np.ndarray
) -> None:
    """Add the entry that uses the largest share of its budget to the case, if it is the worst so far."""
    worst = np.unravel_index(shares.argmax(), shares.shape)
    if case.margin is None or shares[worst] > case.margin.share:
        row, token, pair = worst
        place = f"pair {pair} at position {positions[row, token]:,.0f}"
        margin = Margin(MODELS_ROPE, float(errors[worst]), float(budgets[worst]), float(shares[worst]), place)
        case.add_margin(margin)
