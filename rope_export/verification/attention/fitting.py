"""Finds the one factor, such as a scale, that explains a layer best."""

from collections.abc import Callable

import numpy as np

# The factors that are tried first, as powers of 2.
EXPONENTS = np.arange(-12, 7)
# Each refinement halves the interval, which ends far below the rounding of fp32.
REFINEMENTS = 24


def best_factor(error: Callable[[float], float]) -> float:
    """Return the positive factor with the least error, which must fall towards it from both sides."""
    errors = {float(exponent): error(2.0**exponent) for exponent in EXPONENTS.tolist()}
    best = min(errors, key=errors.__getitem__)
    for halvings in range(1, REFINEMENTS + 1):
        for exponent in (best - 0.5**halvings, best + 0.5**halvings):
            errors[exponent] = error(2.0**exponent)
        best = min(errors, key=errors.__getitem__)
    return 2.0**best
