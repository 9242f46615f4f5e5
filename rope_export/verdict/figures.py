"""What the HTML report draws beside its plots. Nothing here decides a verdict."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class FeatureView:
    """One provider's features of the user's picture, beside PyTorch's."""

    subject: str
    provider: str
    output: str
    # Each is `[rows, columns, 3]` in uint8: the picture, and the three principal components of each side.
    picture: np.ndarray
    model_components: np.ndarray
    components: np.ndarray
    # `[rows, columns]`: the cosine between the two sides' features of each patch.
    similarity: np.ndarray


@dataclass(frozen=True)
class LayerErrors:
    """How close each layer of a text model came to its budget, along the positions."""

    subject: str
    # By layer, and then by `octave_of` a position: the largest share of the budget that was used.
    shares: dict[int, dict[int, float]]


def octave_of(position: int) -> int:
    """Return 0 for position 0, 1 for position 1, 2 for positions 2 and 3, and so on."""
    return max(int(position), 0).bit_length()


@dataclass(frozen=True, eq=False)
class MaskPair:
    """Which keys some queries see in the file and in the model, around a place where the two differ."""

    queries: range
    keys: range
    # Each is `[queries, keys]`: 1 where the key is seen, 0 where not, and NaN where that is not known.
    in_file: np.ndarray
    in_model: np.ndarray
    case: str
    subject: str = ""
    layers: tuple[int, ...] = ()
