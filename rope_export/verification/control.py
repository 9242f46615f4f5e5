"""The control: would this comparison notice if the model's RoPE were wrong?"""

from collections.abc import Sequence
from functools import partial

from rope_export.backbones.perturbation import TableFinder, Weakened
from rope_export.core import codes
from rope_export.core.findings import finding
from rope_export.core.scenarios import Scenario
from rope_export.verification.eager import EagerReference
from rope_export.verification.loop import Runner

# How far the tables are moved towards no rotation at all, mildest first.
SHARES = (0.001, 0.01, 0.1, 1.0)
SMALL, LARGE = 40, 700
NO_ROTATION = "Check that this is the right model, and that its angles are not all zero."


def run_control(runner: Runner, reference: EagerReference, passed: Sequence[Scenario]) -> None:
    """On a small scenario that passed, and on a large one before the comparison is called blind."""
    scenarios = [each for each in passed if not any(step.skipped for step in each.steps[1:])] or passed

    def largest(tokens: int) -> Scenario:
        fitting = [each for each in scenarios if each.steps[-1].total <= tokens] or scenarios[:1]
        return max(fitting, key=lambda each: (each.steps[-1].total, each.plain))

    found = None
    try:
        for scenario in dict.fromkeys([largest(SMALL), largest(LARGE)]):
            finder = TableFinder()
            reference.change = lambda finder=finder: finder
            runner.trial(scenario, reference)
            for share in SHARES if finder.tables else ():
                reference.change = partial(Weakened, finder.tables, share)
                if not runner.trial(scenario, reference):
                    change = (
                        f"{share * max(table.reach for table in finder.tables):.1g} in RoPE's cos and sin"
                    )
                    runner.report.notes.append(
                        f"Control: at {scenario.label}, the comparison notices a change of {change}."
                    )
                    return
            if finder.tables:
                found = finding(
                    codes.BLIND, f"At {scenario.label}, the file also matches the model without its RoPE."
                )
    finally:
        reference.change = None
    message = f"At {scenario.label}, the eager model rotates nothing by angles that differ between tokens."
    runner.report.add_finding(runner.subject, found or finding(codes.BLIND, message, remedy=NO_ROTATION))
