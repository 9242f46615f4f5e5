"""Makes pictures of a provider's features of the user's image, beside those from PyTorch."""

from collections.abc import Mapping

import numpy as np

from rope_export.core.images import RGB, WHITE
from rope_export.core.sizes import Grid
from rope_export.verdict.figures import FeatureView
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import Subject

# A few outlying patches would otherwise take all the contrast.
CLIPPED_PERCENT = 1
NO_FEATURES = "No output has features for each patch, so the picture's are not shown."
SIMILARITY = "On the picture, the least cosine between a patch of {} and PyTorch's is {:.6f} on {}."


def feature_view(
    picture: np.ndarray, grid: Grid, outputs: Mapping[str, tuple[np.ndarray, np.ndarray]], subject: Subject
) -> Observations:
    """Return the view of the last output that has features for each patch.

    Args:
        picture: The picture, as the file was given it.
        grid: Its patches.
        outputs: The model's and the file's values of each output, by its name.
        subject: The file, and the provider that gave its values.
    """
    for name, sides in reversed(list(outputs.items())):
        expected, actual = (_by_patch(side, grid) for side in sides)
        if expected is None or actual is None:
            continue
        lengths = np.linalg.norm(expected, axis=-1) * np.linalg.norm(actual, axis=-1)
        similarity = (expected * actual).sum(axis=-1) / lengths.clip(min=np.finfo(np.float64).tiny)
        model_colours, colours = (colours.reshape(*grid, RGB) for colours in _components(expected, actual))
        view = FeatureView(
            subject.title, subject.provider, name, picture, model_colours, colours, similarity.reshape(grid)
        )
        note = SIMILARITY.format(name, similarity.min(), subject.provider)
        return Observations(feature_views=[view], notes=[note])
    return Observations(notes=[NO_FEATURES] if outputs else [])


def _by_patch(output: np.ndarray, grid: Grid) -> np.ndarray | None:
    """Return the first image's features as `[patches, channels]`, or None if the output has none."""
    patches = grid[0] * grid[1]
    if output.ndim == 4 and output.shape[2:] == grid:
        features = output[0].reshape(-1, patches).T
    elif output.ndim == 4 and output.shape[1:3] == grid:
        features = output[0].reshape(patches, -1)
    elif output.ndim == 3 and output.shape[1] >= patches:
        # Class and register tokens come first.
        features = output[0, -patches:]
    else:
        return None
    if min(features.shape) < RGB:
        return None
    return np.nan_to_num(features.astype(np.float64), posinf=0, neginf=0)


def _components(expected: np.ndarray, actual: np.ndarray) -> list[np.ndarray]:
    """Return both sides as colours. The model's components and range serve both, so that a change shows."""
    mean = expected.mean(axis=0)
    _, _, directions = np.linalg.svd(expected - mean, full_matrices=False)
    projected = [(side - mean) @ directions[:RGB].T for side in (expected, actual)]
    low, high = np.percentile(projected[0], [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT], axis=0)
    spread = np.where(high > low, high - low, 1)
    return [(WHITE * ((side - low) / spread).clip(0, 1)).round().astype(np.uint8) for side in projected]
