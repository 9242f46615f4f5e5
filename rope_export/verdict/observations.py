"""What analyses hand to the verdict: their outcomes, and the details that a report shows."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rope_export.verdict.findings import Finding
from rope_export.verdict.outcomes import Claim, Failed, Outcome, Passed
from rope_export.verdict.results import Details


@dataclass
class Observations(Details):
    outcomes: list[Outcome] = field(default_factory=list)
    # These never fail a run.
    warnings: list[Finding] = field(default_factory=list)

    def extend(self, other: "Observations") -> None:
        self.outcomes += other.outcomes
        self.warnings += other.warnings
        self.extend_details(other)

    def add_findings(self, claim: Claim, findings: Iterable[Finding]) -> None:
        """Record each error as a failure of the claim, and each other finding as a warning."""
        for found in findings:
            if found.severity == "error":
                self.outcomes.append(Failed(claim, found))
            else:
                self.warnings.append(found)

    def went_to_its_end(self, claim: Claim) -> bool:
        return any(isinstance(outcome, Passed) and outcome.claim == claim for outcome in self.outcomes)

    @property
    def is_clean(self) -> bool:
        return all(isinstance(outcome, Passed) for outcome in self.outcomes)
