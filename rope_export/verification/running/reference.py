"""The base class of references, which give the values that a graph's outputs are compared with."""

from collections.abc import Sequence

from rope_export.core.dtypes import Arrays
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Scenario, Step
from rope_export.onnx_files.interface.cache import Cache
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding


class Reference:
    """Follows the graph through one scenario at a time. This base compares nothing.

    Any method may raise NotRunError, or ModelLimitError where the reference itself does not run.
    """

    # Each of its margins has this name as `Margin.against`.
    name = ""

    def begin(self, scenario: Scenario) -> Sequence[Step]:
        """Start a scenario, and return the steps to run."""
        return scenario.steps

    def inputs(self, step: Step, feeds: Arrays) -> Arrays:
        """Return the graph's inputs, with any that only the reference can give."""
        return feeds

    def margins(self, step: Step, feeds: Arrays, outputs: Arrays) -> list[Margin]:
        """Compare the outputs of a step, and return each error beside its budget.

        Raises:
            WrongOutputError: An output is wrong in a way that no margin measures.
        """
        return []

    def fill(self, cache: Cache, step: Step, feeds: Arrays) -> None:
        """After a step, give the cache what the graph did not return: everything, if it was skipped."""
        if step.skipped:
            cache.tensors.clear()

    def confirm_runs(self, step: Step, feeds: Arrays) -> None:
        """Raise ModelLimitError if the reference also fails at this step, where the graph has failed."""

    def excuses_infinity(self, name: str) -> bool:
        """Tell whether the reference, too, returned an infinity in this output at the last step."""
        return False

    def mismatch(self, scenario: Scenario, step: Step, margin: Margin) -> Finding:
        """Return the finding for a margin that is over its budget."""
        return finding(codes.MISMATCH, f"At {scenario.label}, {margin}.")


class WrongOutputError(Exception):
    """An output is wrong: in its numbers, in its shape, or by holding NaN or Inf."""

    def __init__(self, found: Finding, is_not_finite: bool = False) -> None:
        super().__init__(found.message)
        self.is_not_finite = is_not_finite
        self.finding = found
