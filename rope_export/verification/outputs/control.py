"""The control: would this comparison notice if the model's RoPE were wrong?"""

from collections.abc import Sequence
from functools import partial

from rope_export.backbones.recognition.by_value import EagerTable, TableFinder
from rope_export.backbones.reference.runs import Change
from rope_export.backbones.reference.weakening import Weakened
from rope_export.core.scenarios import Scenario
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding
from rope_export.verdict.observations import Observations
from rope_export.verdict.outcomes import CONTROL, Passed, Unknown
from rope_export.verification.outputs.eager_reference import EagerReference
from rope_export.verification.running.runner import Runner

# How far the tables are moved towards no rotation at all, mildest first.
SHARES = (0.001, 0.01, 0.1, 1.0)
SMALL = 40
LARGE = 700
SUSPICIOUSLY_WIDER = 16
INSENSITIVE = "the outputs hardly depend on the RoPE"
NO_ROTATION = "Check that this is the right model, and that its angles are not all zero."


def run_control(runner: Runner, reference: EagerReference, passed: Sequence[Scenario]) -> Observations:
    """Try a small scenario that passed, and a large one before the comparison is called blind."""
    scenarios = [each for each in passed if not any(step.skipped for step in each.steps[1:])] or passed

    def largest(tokens: int) -> Scenario:
        fitting = [each for each in scenarios if each.steps[-1].total <= tokens] or scenarios[:1]
        return max(fitting, key=lambda each: (each.steps[-1].total, each.plain))

    budgets = {case.size: case.budget or 0 for case in runner.cases}
    found = None
    for scenario in dict.fromkeys([largest(SMALL), largest(LARGE)]):
        tables = _tables(runner, reference, scenario)
        if share := _noticed(runner, reference, scenario, tables, SHARES):
            change = f"{share * max(table.reach for table in tables):.1g} in RoPE's cos and sin"
            notes = [f"Control: at {scenario.label}, the comparison notices a change of {change}."]
            # A step in the model, such as a threshold on a score, can widen the budget of some cases only.
            plain = [each for each in scenarios if each.plain]
            widest = max(plain, key=lambda each: budgets[each.label], default=scenario)
            if budgets[widest.label] > SUSPICIOUSLY_WIDER * budgets[scenario.label] and widest.length > 1:
                tables = _tables(runner, reference, widest)
                if tables and not _noticed(runner, reference, widest, tables, SHARES[-1:]):
                    return Observations(notes=notes, outcomes=[Unknown(CONTROL, INSENSITIVE, _blind(widest))])
            return Observations(notes=notes, outcomes=[Passed(CONTROL)])
        found = _blind(scenario) if tables else found
    message = f"At {scenario.label}, the eager model rotates nothing by angles that differ between tokens."
    found = found or finding(codes.BLIND, message, remedy=NO_ROTATION)
    return Observations(outcomes=[Unknown(CONTROL, INSENSITIVE, found)])


def _blind(scenario: Scenario) -> Finding:
    return finding(codes.BLIND, f"At {scenario.label}, the file also matches the model without its RoPE.")


def _passes(runner: Runner, reference: EagerReference, scenario: Scenario, change: Change) -> bool:
    reference.change = change
    try:
        return runner.trial(scenario, reference)
    finally:
        reference.change = None


def _tables(runner: Runner, reference: EagerReference, scenario: Scenario) -> list[EagerTable]:
    finder = TableFinder()
    _passes(runner, reference, scenario, lambda: finder)
    return finder.tables


def _noticed(
    runner: Runner,
    reference: EagerReference,
    scenario: Scenario,
    tables: list[EagerTable],
    shares: Sequence[float],
) -> float | None:
    """The first of the shares that fails the comparison."""
    failing = (s for s in shares if not _passes(runner, reference, scenario, partial(Weakened, tables, s)))
    return next(failing, None) if tables else None
