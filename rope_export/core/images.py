"""What `backbone` can add at the two ends of an image model: a normalisation, and layers as feature maps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rope_export.core.errors import RequestError, brief

WHITE = 255
RGB = 3
MAX_CHANNELS = 64
# The value of --normalize that takes the numbers from the model's own settings.
FROM_CONFIG = "config"


@dataclass(frozen=True)
class Normalization:
    """The mean and the standard deviation of each channel, for pixels from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> Self:
        """Raise RequestError unless these are equally many finite numbers, with each deviation above 0."""
        try:
            result = cls(tuple(map(float, mean)), tuple(map(float, std)))
        except (TypeError, ValueError):
            result = cls((), ())
        is_finite = all(map(math.isfinite, result.mean + result.std))
        if (
            not 1 <= len(result.mean) == len(result.std) <= MAX_CHANNELS
            or not is_finite
            or min(result.std) <= 0
        ):
            raise RequestError(
                f"{brief(mean)} and {brief(std)} are no mean and standard deviation for each channel.",
                f"Give {', '.join(NAMED)}, {FROM_CONFIG}, or numbers such as 0.5,0.5,0.5/0.25,0.25,0.25.",
            )
        if max(map(abs, result.mean)) > 1 or max(result.std) > 1:
            raise RequestError(
                "The mean and the deviation are for pixels from 0 to 1.", f"Divide yours by {WHITE}."
            )
        return result

    @classmethod
    def parse(cls, text: str) -> "Normalization":
        """Read a name, or `means/deviations` with commas between the channels. Raises RequestError."""
        if text.strip().lower() in NAMED:
            return NAMED[text.strip().lower()]
        mean, _, std = text.partition("/")
        return cls.of(mean.split(","), std.split(","))

    def __str__(self) -> str:
        return "/".join(",".join(map(repr, numbers)) for numbers in (self.mean, self.std))

    def offset_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two arrays of `[channels, 1, 1]`. A pixel from 0 to 255 becomes (pixel - offset) * scale."""
        mean, std = (WHITE * np.reshape(numbers, (-1, 1, 1)) for numbers in (self.mean, self.std))
        return mean.astype(np.float32), (1 / std).astype(np.float32)


NAMED = {
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    # These are for DINOv3's models of satellite images, SAT-493M.
    "satellite": Normalization((0.430, 0.411, 0.296), (0.213, 0.156, 0.143)),
}


@dataclass(frozen=True)
class ImageEnds:
    """What is added around an image model. It is false if nothing is."""

    normalization: Normalization | None = None
    # Counted from 0, and from the end if negative.
    layers: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.normalization or self.layers)


def parse_layers(layers: Iterable[int | str]) -> tuple[int, ...]:
    words = [word for layer in layers for word in str(layer).split(",")]
    try:
        return tuple(map(int, words))
    except ValueError as error:
        raise RequestError(
            f"--layers {brief(','.join(words))} are not whole numbers.", "Count from 0, as in 2,5,8,11."
        ) from error
