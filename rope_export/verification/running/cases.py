"""What became of one scenario. Every kind of evidence records its scenarios in this way."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rope_export.core.errors import NotRunError, RunError
from rope_export.core.margins import Margin
from rope_export.core.scenarios import Step
from rope_export.runtimes.weightless.evaluator import UnknownError
from rope_export.verdict.results import CaseResult, Status, Subject


@dataclass
class Case:
    """One scenario as it is run: its worst errors so far, and why it failed or was not run."""

    label: str
    status: Status = "passed"
    reason: str = ""
    # The steps that were compared.
    steps: list[Step] = field(default_factory=list)
    # The error that ended it early, if one did.
    error: NotRunError | RunError | None = None
    # The worst margin against each reference.
    _margins: dict[str, Margin] = field(default_factory=dict)

    @property
    def margin(self) -> Margin | None:
        """The comparison that came closest to its budget, or None if no numbers were compared."""
        return max(self._margins.values(), key=lambda margin: margin.share, default=None)

    @property
    def was_run(self) -> bool:
        return self.status != "not_run"

    def add_margin(self, margin: Margin) -> None:
        """Keep the margin, if it is the worst so far against its reference."""
        worst = self._margins.get(margin.against, margin)
        self._margins[margin.against] = worst.worse(margin)

    def fail(self, reason: str) -> None:
        self.status = "failed"
        self.reason = reason

    @contextmanager
    def recording_errors(self, may_refuse: Callable[[RunError], bool] = lambda _: False) -> Iterator[None]:
        """Turn an error in the block into the case's status, and keep it as `error`.

        The case is not run if it cannot be tried, or if the graph raises an error that `may_refuse` accepts.
        It fails on any other error of the graph.
        """
        try:
            yield
        except (NotRunError, RunError) as error:
            # The frames hold the scenario's arrays, which may be large.
            traceback.clear_frames(error.__traceback__)
            self.error = error
            if isinstance(error, NotRunError | UnknownError):
                self.status = "not_run"
                self.reason = str(error)
            elif may_refuse(error):
                self.status = "not_run"
                self.reason = f"the file does not take it. {error}"
            else:
                self.fail(str(error))

    def result(self, subject: Subject, part: str = "") -> CaseResult:
        """Return the case as a report lists it. `part` says which part of the graph was run."""
        label = f"{part}: {self.label}" if part else self.label
        return CaseResult(subject, label, self.status, tuple(self._margins.values()), self.reason)
