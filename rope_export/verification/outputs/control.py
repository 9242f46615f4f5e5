"""The control: would this comparison notice if the model's RoPE were wrong?

A scenario that passed is run again with the model's cos and sin weakened, and should then fail. A comparison
that still passes with no rotation at all is *blind*.
"""

from collections.abc import Mapping, Sequence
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

# The tables are moved by these shares of the way to no rotation at all, mildest first.
SHARES = (0.001, 0.01, 0.1, 1.0)
SMALL_SCENARIO_TOKENS = 40
LARGE_SCENARIO_TOKENS = 700
# A case whose budget is this many times that of the controlled one gets a control of its own.
SUSPICIOUSLY_WIDER = 16
INSENSITIVE = "the outputs hardly depend on the RoPE"
NO_ROTATION = "Check that this is the right model, and that its angles are not all zero."


def run_control(runner: Runner, reference: EagerReference, passed: Sequence[Scenario]) -> Observations:
    """Show that the comparison notices a wrong RoPE, or report that it is blind.

    A small scenario is tried first, and a large one before the comparison is called blind.

    Args:
        runner: The runner that compared the file, and holds its cases.
        reference: The model that it was compared with.
        passed: The scenarios that passed.
    """
    scenarios = [scenario for scenario in passed if not _skips_a_later_step(scenario)] or passed
    budgets = {case.size: case.budget or 0 for case in runner.cases}
    small = _largest_within(scenarios, SMALL_SCENARIO_TOKENS)
    large = _largest_within(scenarios, LARGE_SCENARIO_TOKENS)

    blindness = None
    for scenario in dict.fromkeys([small, large]):
        tables = _find_tables(runner, reference, scenario)
        if not tables:
            continue
        share = _first_noticed_share(runner, reference, scenario, tables, SHARES)
        if share is None:
            blindness = _blind_finding(scenario)
            continue

        change = f"{share * max(table.reach for table in tables):.1g} in RoPE's cos and sin"
        notes = [f"Control: at {scenario.label}, the comparison notices a change of {change}."]
        wider = _with_much_wider_budget(scenario, scenarios, budgets)
        if wider is not None and _is_blind_at(runner, reference, wider):
            return Observations(notes=notes, outcomes=[Unknown(CONTROL, INSENSITIVE, _blind_finding(wider))])
        return Observations(notes=notes, outcomes=[Passed(CONTROL)])

    if blindness is None:
        message = f"At {large.label}, the eager model rotates nothing by angles that differ between tokens."
        blindness = finding(codes.BLIND, message, remedy=NO_ROTATION)
    return Observations(outcomes=[Unknown(CONTROL, INSENSITIVE, blindness)])


def _skips_a_later_step(scenario: Scenario) -> bool:
    return any(step.skipped for step in scenario.steps[1:])


def _largest_within(scenarios: Sequence[Scenario], tokens: int) -> Scenario:
    """Return the longest scenario of at most this many tokens, preferably a plain one, or else the first."""
    fitting = [scenario for scenario in scenarios if scenario.steps[-1].total <= tokens] or scenarios[:1]
    return max(fitting, key=lambda scenario: (scenario.steps[-1].total, scenario.plain))


def _with_much_wider_budget(
    controlled: Scenario, scenarios: Sequence[Scenario], budgets: Mapping[str, float]
) -> Scenario | None:
    """Return the plain scenario with the widest budget, if the control of `controlled` cannot speak for it.

    A step in the model, such as a threshold on a score, can widen the budget of some cases only.
    """
    plain = [scenario for scenario in scenarios if scenario.plain]
    widest = max(plain, key=lambda scenario: budgets[scenario.label], default=controlled)
    if budgets[widest.label] > SUSPICIOUSLY_WIDER * budgets[controlled.label] and widest.length > 1:
        return widest
    return None


def _is_blind_at(runner: Runner, reference: EagerReference, scenario: Scenario) -> bool:
    """Tell whether the model rotates in this scenario, and the file matches it without that too."""
    tables = _find_tables(runner, reference, scenario)
    if not tables:
        return False
    return _first_noticed_share(runner, reference, scenario, tables, SHARES[-1:]) is None


def _blind_finding(scenario: Scenario) -> Finding:
    return finding(codes.BLIND, f"At {scenario.label}, the file also matches the model without its RoPE.")


def _passes(runner: Runner, reference: EagerReference, scenario: Scenario, change: Change) -> bool:
    """Tell whether the file matches the model while that runs under `change`."""
    reference.change = change
    try:
        return runner.trial(scenario, reference)
    finally:
        reference.change = None


def _find_tables(runner: Runner, reference: EagerReference, scenario: Scenario) -> list[EagerTable]:
    """Return the cos and sin tables that the eager model uses in this scenario."""
    finder = TableFinder()
    _passes(runner, reference, scenario, lambda: finder)
    return finder.tables


def _first_noticed_share(
    runner: Runner,
    reference: EagerReference,
    scenario: Scenario,
    tables: list[EagerTable],
    shares: Sequence[float],
) -> float | None:
    """Weaken the tables by each share in turn, and return the first that fails the comparison."""
    for share in shares:
        if not _passes(runner, reference, scenario, partial(Weakened, tables, share)):
            return share
    return None
