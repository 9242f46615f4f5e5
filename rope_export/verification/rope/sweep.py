"""One site of a file against one RoPE of a model, over the whole range."""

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
MAX_RUNS = 2**17
# The profile has this many points to each doubling of the position.
POINTS_PER_OCTAVE = 2


class SiteComparison:
    def __init__(
        self, sampler: Sampler, variant: Variant, expected: Expectation, asked: SweepRange, grid: Size | None
    ) -> None:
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
        """A difference that is understood is allowed for, and the sweep starts again to look past it."""
        signature = self._sampler.signature
        takes_grid = self._grid is not None or (
            signature.two_dimensional and Role.POSITIONS not in self._sampler.roles
        )
        while True:
            count = min(self.end or self.range.swept, self.range.swept)
            if takes_grid:
                scenarios = grid_scenarios(signature, count, self._grid)
            else:
                scenarios = list(sequence_scenarios(self._sampler, self._variant, count))
                scenarios += filter(
                    None, [far_scenario(self._sampler, count, self.end or self.range.sampled)]
                )
            try:
                failure = self._sweep(scenarios)
            except RunError:
                if takes_grid or self.end or not self._find_end():
                    raise
                continue
            if failure is None:
                self.is_finished = True
                return
            with np.errstate(over="ignore", invalid="ignore"):  # a far position is tried in fp16
                cause = Diagnosis(self._sampler, self._variant, self.expected, failure, count).cause()
            self.differences += cause.differences
            if cause.then is None:
                self.cases[-1].reason = cause.differences[0].text
                if not takes_grid and not self.end:
                    self._find_end()
                    self._complete_profile()
                return
            self.expected = cause.then

    def _find_end(self) -> bool:
        """Tell whether the tables end inside the range. Raises RunError if that cannot be told."""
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
        """The sweep stops at the first fault, and the plot goes on to the end of the range."""
        survey = Survey(self._sampler, cached=self.cases[-1].steps[-1].past > 0)
        with suppress(RunError, NotRunError):  # The fault is recorded already, and this is only a plot.
            lengths = np.geomspace(2, self.end or self.range.swept, 24).round().astype(int).tolist()
            for length in lengths if survey.step_to(lengths[-1], 1).size.tokens == 1 else lengths[-1:]:
                for sample in survey.samples(length, 16):
                    self._compare(sample, Case(""))

    def _sweep(self, scenarios: Sequence[Scenario]) -> Failure | None:
        """Compare the scenarios in order, and return the first failure.

        Raises:
            RunError: The file has no tables at some step.
        """
        self.cases = []
        self._profile = {}
        for scenario in scenarios:
            # A file may number padded tokens in two ways. The second is tried if the first fails.
            if scenario.label == BY_COUNT and self.cases[-1].label == BY_INDEX:
                continue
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
        if (
            sum(self._sampler.runs_needed(step.size.tokens) for step in scenario.steps if not step.size.grid)
            > 2 * MAX_RUNS
        ):
            raise NotRunError(f"the file would need more than {2 * MAX_RUNS:,} steps")
        refused: Step | None = None
        for step in scenario.steps:
            try:
                for sample in self._sampler.samples(step):
                    case.steps.append(sample.step)
                    if failure := self._compare(sample, case):
                        return failure
                refused = None
            except UnknownError:
                raise
            except RunError:
                # A model may refuse some small grids. Its tables have ended if it refuses all from one on.
                if not step.size.grid or not any(each.steps for each in self.cases):
                    raise
                refused = refused or step
        if refused and scenario.label in ("heights", "widths"):
            self._grid_ends(refused, scenario.label)
        return None

    def _grid_ends(self, refused: Step, label: str) -> None:
        side = refused.size.longest_side - 1
        if side < self.range.needed:
            text = (
                f"the file's tables end at a {label.removesuffix('s')} of {side:,} patches, "
                f"and the range at {self.range.needed:,}"
            )
            self.differences.append(Difference(codes.ROPE_RANGE, text))

    def _compare(self, sample: Sample, case: Case) -> Failure | None:
        step = sample.step
        expected = self.expected
        coordinates = expected.coordinates(step)
        frequencies = expected.frequencies(step.length)
        lowest: tuple[float, int, int] | None = None
        for start in range(0, step.size.tokens, BLOCK):
            block = slice(start, start + BLOCK)
            errors, budgets = expected.errors(sample.phasors[:, block], coordinates[..., block], frequencies)
            if sample.second is not None:
                errors = np.maximum(
                    errors, expected.errors(sample.second[:, block], coordinates[..., block], frequencies)[0]
                )
            if step.mask is not None:
                errors = np.where(step.mask[:, step.past :, None][:, block], errors, 0)
                budgets = np.broadcast_to(budgets, errors.shape)
            with np.errstate(over="ignore"):
                shares = errors / budgets
            where = np.broadcast_to(self._positions(step, coordinates, block), shares.shape[:2])
            self._record(case, where, errors, budgets, shares)
            if (wrong := shares.max(axis=-1) > 1).any():
                row, token = np.unravel_index(np.where(wrong, where, np.inf).argmin(), wrong.shape)
                lowest = min(lowest or (np.inf, 0, 0), (where[row, token], int(row), start + int(token)))
        return Failure(sample, *lowest[1:]) if lowest else None

    def _positions(self, step: Step, coordinates: np.ndarray, block: slice) -> np.ndarray:
        """`[batch or 1, tokens]`. On a grid, the larger of a patch's row and column."""
        if step.size.grid is None:
            return coordinates[..., block].max(axis=0) - self.expected.shift
        patches = (np.arange(step.size.tokens)[block] - step.size.prefix).clip(0)
        return np.maximum(*np.divmod(patches, step.size.grid[1]))[None]

    def _record(
        self, case: Case, where: np.ndarray, errors: np.ndarray, budgets: np.ndarray, shares: np.ndarray
    ) -> None:
        at = np.unravel_index(shares.argmax(), shares.shape)
        if case.margin is None or shares[at] > case.margin.share:
            place = f"pair {at[2]} at position {where[at[:2]]:,.0f}"
            case.add_margin(
                Margin(MODELS_ROPE, float(errors[at]), float(budgets[at]), float(shares[at]), place)
            )
        bins = (POINTS_PER_OCTAVE * np.log2(where + 1)).astype(int)
        largest = errors.max(axis=-1)
        widest = budgets.max(axis=-1)
        for number in np.unique(bins).tolist():
            own = bins == number
            before = self._profile.get(number, ProfilePoint(0, 0, 0))
            self._profile[number] = ProfilePoint(
                max(before.position, int(where[own].max())),
                max(before.error, float(largest[own].max())),
                max(before.budget, float(widest[own].max())),
            )
