"""Sizes as users type them, their limits, and the wording of numbers in messages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rope_export.core.errors import RequestError, brief

MAX_TOKENS = 2**20
MAX_ELEMENTS = 2**28
MAX_HEADS = 1024
MAX_POSITIONS = 2**30

Grid = tuple[int, int]


@dataclass(frozen=True)
class Size:
    """One concrete shape of q and k. On a grid, `tokens` counts the prefix tokens too."""

    tokens: int
    grid: Grid | None = None
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    # Pixels of an image past its last whole patch: below it, and beside it.
    remainder: Grid = (0, 0)

    @property
    def prefix(self) -> int:
        """The number of tokens before a grid's patches, such as class and register tokens."""
        return self.tokens - self.grid[0] * self.grid[1] if self.grid else 0

    @property
    def longest_side(self) -> int:
        return max(self.grid) if self.grid else self.tokens

    def with_tokens(self, tokens: int) -> "Size":
        return replace(self, tokens=tokens)

    def __str__(self) -> str:
        text = f"{self.grid[0]}x{self.grid[1]}" if self.grid else counted(self.tokens, "token")
        if self.prefix:
            text += f" {self.prefix:+} prefix"
        if any(self.remainder):
            text += f" and {self.remainder[0]}x{self.remainder[1]} pixels more"
        return f"{text}, batch {self.batch}" if self.batch > 1 else text

    def require_room(self, head_dim: int) -> None:
        """Raise RequestError if q and k would be too large at this size."""
        elements = self.batch * (self.heads + self.kv_heads) * self.tokens * head_dim
        if elements > MAX_ELEMENTS:
            raise RequestError(
                f"At {self} with {self.heads} + {self.kv_heads} heads of {head_dim}, q and k hold "
                f"{elements:,} values. The limit is {MAX_ELEMENTS:,}.",
                "Ask for a smaller size, batch or number of heads, or export with dynamic sizes.",
            )


def _two_sides(sides: str | Grid) -> Grid | None:
    text = "x".join(map(str, sides)) if isinstance(sides, tuple | list) else str(sides)
    match = re.fullmatch(r"\s*(\d{1,12})\s*[xX×]\s*(\d{1,12})\s*", text)
    return (int(match[1]), int(match[2])) if match else None


def parse_image_size(size: str | Grid) -> Grid:
    """Return the height and width of an image such as "480x640", or raise RequestError."""
    sides = _two_sides(size)
    if sides is None:
        raise RequestError(
            f"--image-size {brief(size)} is not a size.", "Write height x width, as in 480x640."
        )
    return sides


def size_of_image(pixels: Grid, patch_size: int, batch: int = 1) -> Size:
    """Return the grid that an image has in patches of this size. Raises RequestError if out of range."""
    (rows, below), (columns, beside) = (divmod(side, patch_size) for side in pixels)
    if not 1 <= rows * columns <= MAX_TOKENS:
        raise RequestError(
            f"--image-size {pixels[0]}x{pixels[1]} has {rows * columns:,} patches of {patch_size} pixels.",
            f"Give pixels, for 1 to {MAX_TOKENS:,} patches.",
        )
    return Size(rows * columns, (rows, columns), batch, remainder=(below, beside))


def parse_grid(grid: str | Grid) -> Grid:
    """Return the rows and columns of a grid such as "14x14", or raise RequestError."""
    sides = _two_sides(grid)
    if sides is None:
        raise RequestError(f"--grid {brief(grid)} is not a grid.", "Write rows x columns, such as 14x14.")
    height, width = sides
    if not 1 <= height * width <= MAX_TOKENS:
        raise RequestError(f"--grid {height}x{width} is out of range.", f"Give 1 to {MAX_TOKENS:,} patches.")
    return height, width


def in_range(option: str, value: int, low: int = 1, high: int = MAX_TOKENS) -> int:
    """Return an option's value if it is an integer from `low` to `high`, or raise RequestError."""
    if not isinstance(value, int) or not low <= value <= high:
        raise RequestError(f"{option} {brief(value)} is out of range.", f"Give {low} to {high:,}.")
    return value


def parse_max_position(asked: int | None) -> int | None:
    return None if asked is None else in_range("--max-position", asked, 0, MAX_POSITIONS - 1)


def spans(numbers: Iterable[int]) -> str:
    """Return the numbers as a phrase, such as "0 to 4, 6 and 7"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])

    parts = []
    for run in runs:
        if len(run) > 2:
            parts.append(f"{run[0]} to {run[-1]}")
        else:
            parts.extend(map(str, run))
    *most, last = parts
    return f"{', '.join(most)} and {last}" if most else last


def named_layers(numbers: Iterable[int]) -> str:
    """Return a phrase such as "layer 3" or "layers 0 to 31"."""
    distinct = set(numbers)
    return f"{'layer' if len(distinct) == 1 else 'layers'} {spans(distinct)}"


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 token" or "2 tokens"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
