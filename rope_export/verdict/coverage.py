"""The kinds of evidence behind a verdict, and how far each one reaches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from rope_export.core.scenarios import Step

Evidence = Literal["rules", "runs", "rope", "attention", "outputs"]


@dataclass
class Coverage:
    """One kind of evidence on one graph. The fields are the largest values reached, where they apply."""

    subject: str
    evidence: Evidence
    max_position: int | None = None
    max_tokens: int | None = None
    max_height: int | None = None
    max_width: int | None = None
    cached_steps: bool = False

    @classmethod
    def of(cls, subject: str, evidence: Evidence, steps: Iterable[Step]) -> Self:
        coverage = cls(subject, evidence)
        for step in steps:
            coverage.include(step)
        return coverage

    @property
    def last_position(self) -> int:
        """The last position that was reached. On a grid, the lesser of the last row and the last column."""
        sides = min(self.max_height or 0, self.max_width or 0)
        return sides - 1 if self.max_position is None else self.max_position

    def include(self, step: Step) -> None:
        if step.given and step.size.tokens == 1:  # the size of a user's own inputs is not known
            return
        if step.size.grid:
            self.max_height = max(self.max_height or 0, step.size.grid[0])
            self.max_width = max(self.max_width or 0, step.size.grid[1])
        if step.positions is not None or not step.size.grid:
            self.max_position = max(self.max_position or 0, step.length - 1)
            self.max_tokens = max(self.max_tokens or 0, step.total)
        self.cached_steps |= step.past > 0
