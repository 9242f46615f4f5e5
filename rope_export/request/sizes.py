"""The sizes that the options ask for, and whether a model or a file can take them."""

from dataclasses import dataclass, fields
from typing import Any, Self

from rope_export.core.errors import RequestError, choose
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.core.sizes import (
    MAX_HEADS,
    Grid,
    Size,
    in_range,
    parse_grid,
    parse_image_size,
    size_of_image,
)
from rope_export.core.targets import Target
from rope_export.graphs.plan import GraphKind
from rope_export.onnx_files.interface.signature import Signature
from rope_export.request.options import CheckOptions, OneSizeOptions, SweepOptions, several
from rope_export.runtimes.providers import Provider
from rope_export.sources.variant import Variant

MAX_PREFIX_TOKENS = 4096
# The lowest and highest values of the fields that do not have the usual range of a size.
LIMITS = {"heads": (1, MAX_HEADS), "kv_heads": (1, MAX_HEADS), "prefix_tokens": (0, MAX_PREFIX_TOKENS)}
# A size with no more tokens than this is cheap enough to try at a batch of 2.
MAX_BATCHED_TOKENS = 1024


@dataclass(frozen=True)
class FixedSizes:
    """The sizes to fix a graph at."""

    grid: Grid | None = None
    length: int | None = None
    batch: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    prefix_tokens: int | None = None
    past: int | None = None
    # In the packed layout the heads are fixed, even where nothing else is.
    packed: bool = False
    # --image-size. It gives a grid once the size of a patch is known.
    pixels: Grid | None = None

    @property
    def is_fixed(self) -> bool:
        return self.grid is not None or self.length is not None or self.pixels is not None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("grid", "packed", "pixels") or value is None:
                continue
            option = f"--{name.replace('_', '-')}"
            in_range(option, value, *LIMITS.get(name, ()))
            is_fixed_by_packing = self.packed and name in ("heads", "kv_heads")
            if not self.is_fixed and not is_fixed_by_packing:
                raise RequestError(f"{option} {value} sets a fixed size.", "Add --grid HxW or --length N.")

        if self.grid and self.length:
            raise RequestError("--grid and --length both set the size.", "Give one of them.")
        if self.pixels and (self.grid or self.length):
            raise RequestError(
                "--image-size sets the size, and so do --grid and --length.", "Give one of them."
            )

    @classmethod
    def of(cls, options: OneSizeOptions) -> Self:
        """Read the sizes from a command's options. One that the command lacks stays unset."""
        given: dict[str, Any] = {
            field.name: getattr(options, field.name, None) for field in fields(cls) if field.name != "grid"
        }
        given["packed"] = is_packed(getattr(options, "layout", "heads"))
        image_size = getattr(options, "image_size", None)
        given["pixels"] = None if image_size is None else parse_image_size(image_size)
        grid = None if options.grid is None else parse_grid(options.grid)
        return cls(grid, **given)

    def model_size(self, patch_size: int | None = None) -> Size | None:
        """Return the size to fix a whole model at, or None if it stays dynamic.

        Args:
            patch_size: That of a model which takes an image, or None for any other.

        Raises:
            RequestError: --image-size does not suit the model.
        """
        if self.pixels:
            return size_of_image(self.pixels, _patch_for_pixels(patch_size), self.batch or 1)
        tokens = self.grid[0] * self.grid[1] if self.grid else self.length
        return None if tokens is None else Size(tokens, self.grid, self.batch or 1)

    def fixed_size(self, variant: Variant, kind: GraphKind) -> Size | None:
        """Return the size to fix a graph of the RoPE alone at, or None if it stays dynamic.

        Raises:
            RequestError: A size does not suit this RoPE, or this kind of graph.
        """
        rope = variant.rope
        if self.grid and not rope.two_dimensional:
            raise RequestError(f"{variant.label} has no grid.", "Use --length N.")
        if self.length and rope.kind == "grid":
            raise RequestError(f"{variant.label} takes a grid, not a length.", "Use --grid HxW.")
        has_prefix = rope.kind == "grid" and kind == "apply"
        if self.prefix_tokens and not has_prefix:
            raise RequestError("--prefix-tokens is for DINOv3 and TarFlow apply graphs.", "Leave it out.")

        if self.grid:
            tokens = self.grid[0] * self.grid[1]
            if has_prefix:
                tokens += variant.prefix_tokens if self.prefix_tokens is None else self.prefix_tokens
        elif self.length is not None:
            tokens = self.length
        else:
            return None

        batch = self.batch or 1
        if kind == "tables":
            return Size(tokens, self.grid, 1 if rope.two_dimensional else batch)
        return Size(tokens, self.grid, batch, *self._heads(variant))

    def packing(self, variant: Variant) -> Packing | None:
        return Packing(*self._heads(variant)) if self.packed else None

    def _heads(self, variant: Variant) -> tuple[int, int]:
        """Return the numbers of query heads and of key heads."""
        heads = self.heads or variant.heads
        return heads, self.kv_heads or min(variant.kv_heads, heads)


def is_packed(layout: str) -> bool:
    return choose("layout", layout, ("heads", "packed")) == "packed"


def asked_sizes(options: SweepOptions) -> list[Size]:
    """Return the sizes of --length and --grid, ascending. Each has a batch above 1 where that is cheap."""
    # Each extent is a number of tokens, and their grid if they have one.
    extents = set[tuple[int, Grid | None]]()
    for length in several(options.length):
        extents.add((in_range("--length", length), None))

    for height, width in map(parse_grid, _several_pairs(options.grid)):
        extents.add((height * width, (height, width)))

    sizes = []
    for tokens, grid in sorted(extents, key=lambda extent: (extent[0], extent[1] or ())):
        batch = 2 if tokens <= MAX_BATCHED_TOKENS else 1
        sizes.append(Size(tokens, grid, batch))
    return sizes


def asked_images(options: CheckOptions, signature: Signature) -> list[Size]:
    """Return the sizes of --image-size for a file. Raises RequestError if it takes no image."""
    images = map(parse_image_size, _several_pairs(options.image_size))
    return [size_of_image(pixels, _patch_for_pixels(signature.image_patch_size)) for pixels in images]


def _several_pairs(value: object) -> list[str | Grid]:
    is_one_pair = isinstance(value, tuple) and all(isinstance(side, int) for side in value)
    return several([value] if is_one_pair else value)


def _patch_for_pixels(patch_size: int | None) -> int:
    if patch_size is None:
        raise RequestError(
            "--image-size is for a model that takes an image.", "Use --grid HxW or --length N."
        )
    return patch_size


def require_whole_blocks(size: Size, merge: int) -> None:
    """Raise RequestError unless blocks of `merge` by `merge` patches fill the size's grid."""
    if size.grid and any(side % merge for side in size.grid):
        raise RequestError(
            f"The model merges patches in blocks of {merge}x{merge}, which do not fill {size}.",
            f"Make each side a multiple of {merge}.",
        )


def require_sizes_suit(
    sizes: list[Size], two_dimensional: bool, signature: Signature | None = None, in_one_step: bool = False
) -> None:
    """Check that a model, or its file, takes each of the sizes.

    Args:
        sizes: The sizes that were asked for.
        two_dimensional: Whether the model takes grids.
        signature: The file's inputs and outputs, if there is a file.
        in_one_step: Whether a size must fit one step. Otherwise a decoder with a fixed number of tokens
            takes any multiple of that, in as many steps.

    Raises:
        RequestError: It does not take one of them.
    """
    for size in sizes:
        if bool(size.grid) != two_dimensional:
            wanted = "--grid HxW" if two_dimensional else "--length N"
            raise RequestError(f"The model does not take {size}.", f"Use {wanted}.")
        if signature is None:
            continue

        fitted = signature.fitted(size)
        fits_in_steps = signature.decodes and not in_one_step and size.tokens % fitted.tokens == 0
        require_whole_blocks(size, signature.merge)
        if (fitted.tokens, fitted.grid) != (size.tokens, size.grid) and not fits_in_steps:
            raise RequestError(
                f"The file is fixed at {fitted}, so it cannot take {size}.", "Leave the size out."
            )


def require_runnable(signature: Signature, provider: Provider) -> None:
    if provider.static and not signature.static:
        raise RequestError(
            f"Provider {provider.name} runs fixed sizes only, and the file's are dynamic.",
            "Fix them with `rope-export fix` and --grid or --length.",
        )


def fixed_step(sizes: FixedSizes, signature: Signature, target: Target) -> Step | None:
    """Return the size and the past to fix the file at, or None if its sizes stay as they are.

    Raises:
        RequestError: The file cannot take these sizes, or the target needs sizes that were not given.
    """
    size = sizes.model_size(signature.image_patch_size)
    if size is None:
        must_be_fixed = target.static or (target.static_images and signature.two_dimensional)
        if must_be_fixed and not signature.static:
            option = "--grid HxW" if signature.two_dimensional else "--length N"
            if signature.decodes:
                option += " and --past N"
            raise RequestError(f"Target {target.name} takes fixed sizes only.", f"Add {option}.")
        return None

    if signature.takes_grid:
        raise RequestError(
            "The file takes its grid as an input, so its sizes cannot be fixed.",
            "Export it again with --grid.",
        )
    require_sizes_suit([size], signature.two_dimensional, signature, in_one_step=True)
    fitted = signature.fitted(size)
    if sizes.batch and fitted.batch != sizes.batch:
        raise RequestError(f"The file's batch is fixed at {fitted.batch}.", "Leave out --batch.")
    return Step(fitted, past=_fixed_past(sizes.past, signature))


def _fixed_past(asked_past: int | None, signature: Signature) -> int:
    """Return the length to fix the cache at: that of --past, or else the file's own."""
    file_past = signature.fixed("past")
    if asked_past and not signature.decodes:
        raise RequestError(
            "--past is the length of a decoder's cache, and the file takes none.", "Leave it out."
        )
    if asked_past and file_past not in (None, asked_past):
        raise RequestError(f"The file's past is fixed at {file_past}.", "Leave out --past.")
    if asked_past and not file_past and signature.refuses_left_padding:
        raise RequestError(
            "A past of a fixed size is padded on the left, which a file that was made for genai refuses.",
            "Fix the sizes of the file that it was made from.",
        )

    past = asked_past or file_past or 0
    if signature.decodes and not past:
        raise RequestError(
            "The file is a decoder, and with its past fixed at 0 it could not generate.",
            "Add --past N: the most tokens that come before a step.",
        )
    return past
