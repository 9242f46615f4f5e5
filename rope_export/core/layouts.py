"""Which two channels form a pair, and which position axis drives it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from rope_export.core.errors import RequestError

Pairing = Literal["half", "adjacent", "deinterleave", "half-per-axis"]
Bands = Literal["contiguous", "interleaved", "ernie", "alternating"]
AxialOrder = Literal["hw", "wh", "even-odd", "alternating", "thw"]
Channels = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True)
class Layout:
    """Which channels of a head are paired. The first `2 * pairs` are rotated, and the rest pass through.

    half           pair i is (i, i + pairs)
    adjacent       pair i is (2i, 2i + 1)
    deinterleave   read as adjacent, written as half
    half-per-axis  half, within each half of the rotated channels
    """

    head_dim: int
    pairs: int
    pairing: Pairing = "half"

    def __post_init__(self) -> None:
        if self.pairs < 1 or self.width > self.head_dim:
            raise ValueError(f"{self} does not fit its head")
        if self.pairing == "half-per-axis" and self.pairs % 2:
            raise ValueError(f"{self} needs an even number of pairs")

    @property
    def width(self) -> int:
        """The number of rotated channels."""
        return 2 * self.pairs

    @property
    def read(self) -> Channels:
        """The first and the second channel of each pair, in the input."""
        return self._channels("adjacent" if self.pairing == "deinterleave" else self.pairing)

    @property
    def write(self) -> Channels:
        """The first and the second channel of each pair, in the output."""
        return self._channels("half" if self.pairing == "deinterleave" else self.pairing)

    @property
    def column_pairs(self) -> NDArray[np.int64]:
        """The pair behind each rotated output channel, which is each column of cos and sin."""
        columns = np.empty(self.width, np.int64)
        for channels in self.write:
            columns[channels] = np.arange(self.pairs)
        return columns

    @property
    def column_signs(self) -> NDArray[np.float64]:
        """The sign of the sine term in each rotated output channel."""
        signs = np.ones(self.width)
        signs[self.write[0]] = -1
        return signs

    def _channels(self, pairing: Pairing) -> Channels:
        # The two channels of a pair lie this far apart.
        span = {"adjacent": 1, "half": self.pairs, "half-per-axis": self.pairs // 2}[pairing]
        blocks = np.arange(self.width).reshape(-1, 2, span)
        return blocks[:, 0].ravel(), blocks[:, 1].ravel()


def mrope_axes(bands: Bands, sections: list[int], pairs: int) -> tuple[int, ...]:
    """Return the axis of each pair of an M-RoPE: 0 (time), 1 (height) or 2 (width).

    Args:
        bands: How the axes are spread over the pairs.
        sections: The config's mrope_section, which gives the number of pairs on each axis.
        pairs: The number of rotated pairs.

    Raises:
        RequestError: The sections do not fit the pairs.
    """
    if bands == "alternating":
        return tuple(pair % 2 for pair in range(pairs))
    if sum(sections) != pairs:
        raise RequestError(
            f"mrope_section = {sections} adds up to {sum(sections)}, but there are {pairs} rotated pairs.",
            f"Give three sections that add up to {pairs}.",
        )

    if bands == "interleaved":
        # The axes take turns. Once an axis has had its section, its turns go to time.
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    if bands == "ernie":
        height, width, time = sections
        if height != width:
            raise RequestError(
                f"mrope_section = {sections} cannot alternate height and width.",
                "Make its first two entries equal.",
            )
        return (1, 2) * height + (0,) * time

    axes: list[int] = []
    for axis, size in enumerate(sections):
        axes += [axis] * size
    return tuple(axes)


def axial_pairs(order: AxialOrder, pairs: int) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    """Return each pair's axis, and its index in a ladder of `pairs` frequencies.

    The axes are numbered in the order (time,) height, width.
    """
    if order == "thw":
        return tuple(np.arange(3).repeat(pairs // 3).tolist()), np.tile(np.arange(0, pairs, 3), 3)
    half = pairs // 2
    even = np.arange(0, pairs, 2)
    if order == "alternating":
        return (1, 0) * half, even.repeat(2)
    first, second = (1, 0) if order == "wh" else (0, 1)
    axes = (first,) * half + (second,) * half
    second_rungs = even + 1 if order == "even-odd" else even
    return axes, np.concatenate([even, second_rungs])
