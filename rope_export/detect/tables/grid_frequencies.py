"""Measures the frequencies of a file that makes its tables from the two sides of any grid."""

import numpy as np

from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.detect.tables.fitting import Fit, fit
from rope_export.detect.tables.sampling import Sampler

# On squares of these sides, no pair of a usual model turns by half a circle from one patch to the next.
SIDES = (32, 48)


def fit_on_grids(sampler: Sampler) -> Fit | None:
    """Return the frequencies that give the tables of two squares, if any do.

    The positions are taken to be the patches' indices, or else DINOv3's centres from -1 to 1.

    Raises:
        RunError, NotRunError: The tables cannot be computed.
    """
    squares = [phasors for side in SIDES if (phasors := _square(sampler, side)) is not None]
    if len(squares) < len(SIDES):
        return None
    for is_centred in (False, True):
        points = [_positions(side, is_centred) for side in SIDES]
        fitted = fit(points[0], squares[0], sampler.allowance)
        if fitted and all(fitted.explains(*square).all() for square in zip(points, squares, strict=True)):
            return fitted
    return None


def _square(sampler: Sampler, side: int) -> np.ndarray | None:
    """Return `[patches, pairs]` phasors on a square grid, or None if the file does not take that."""
    size = sampler.signature.fitted(Size(side * side, (side, side)))
    if size.grid != (side, side):
        return None
    sample = next(iter(sampler.samples(Step(size))), None)
    # Class and register tokens come first.
    return sample.phasors[0, -size.tokens :] if sample else None


def _positions(side: int, is_centred: bool) -> np.ndarray:
    indices = np.indices((side, side)).reshape(2, -1).astype(np.float64)
    return (2 * indices + 1) / side - 1 if is_centred else indices
