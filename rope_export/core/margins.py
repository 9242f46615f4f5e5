"""Sets errors against their budgets, or tolerances, and keeps the element that comes closest to failing."""

from dataclasses import dataclass

import numpy as np

from rope_export.core.schedules import Floats


def shares(error: Floats, budget: Floats) -> Floats:
    """Return the share of its budget that each error uses. NaN, or any error with no budget, is infinite."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        used = error / budget
    used[error == 0] = 0
    used[np.isnan(used)] = np.inf
    return used


@dataclass(frozen=True)
class Margin:
    """The worst element of one comparison."""

    # The name of the reference.
    against: str
    error: float = 0.0
    budget: float = 0.0
    # The error over the budget. It is negative while nothing has been compared.
    share: float = -1.0
    where: str = ""

    @property
    def passed(self) -> bool:
        return 0 <= self.share <= 1

    def __str__(self) -> str:
        miss = f"{self.where} is off by {self.error:.3g} against {self.against}"
        return f"{miss}, with a budget of {self.budget:.3g}"

    def worse(self, other: "Margin") -> "Margin":
        return other if other.share > self.share else self


def worst_element(
    against: str, name: str, error: Floats, budget: Floats, used: Floats, tokens: np.ndarray | None = None
) -> Margin:
    """Return the margin of the element that uses most of its budget.

    Args:
        against: The name of the reference.
        name: The name of the tensor.
        error: Each element's error.
        budget: The error that each element may have.
        used: The `shares` of those two.
        tokens: The true index of each row, if the arrays hold only some of them.
    """
    # Among equals, such as exact elements, report the one with the largest budget.
    index = np.unravel_index(np.argmax(used if used.any() else budget), used.shape)
    place = [int(i) for i in index]
    if tokens is not None:
        place[-2] = int(tokens[place[-2]])
    return Margin(against, float(error[index]), float(budget[index]), float(used[index]), f"{name}{place}")
