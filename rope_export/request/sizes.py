"""The sizes that the options ask for, and whether a model or a file can take them."""

from dataclasses import dataclass, fields
from typing import Any, Self

from rope_export.core.errors import RequestError, choose
from rope_export.core.packing import Packing
from rope_export.core.scenarios import Step
from rope_export.core.sizes import MAX_HEADS, Grid, Size, in_range, parse_grid
from rope_export.core.targets import Target
from rope_export.graphs.plan import GraphKind
from rope_export.onnx_files.interface.signature import Signature
from rope_export.request.options import OneSizeOptions, SweepOptions, several
from rope_export.runtimes.providers import Provider
from rope_export.sources.variant import Variant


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
    # Then the heads are fixed, even where nothing else is.
    packed: bool = False

    def __post_init__(self) -> None:
        limits = {"heads": (1, MAX_HEADS), "kv_heads": (1, MAX_HEADS), "prefix_tokens": (0, 4096)}
        for name, value in vars(self).items():
            option = f"--{name.replace('_', '-')}"
            if name not in ("grid", "packed") and value is not None:
                in_range(option, value, *limits.get(name, ()))
                if self.grid is None and self.length is None and not (self.packed and "heads" in name):
                    raise RequestError(
                        f"{option} {value} sets a fixed size.", "Add --grid HxW or --length N."
                    )
        if self.grid and self.length:
            raise RequestError("--grid and --length both set the size.", "Give one of them.")

    @classmethod
    def of(cls, options: OneSizeOptions) -> Self:
        given: dict[str, Any] = {
            field.name: getattr(options, field.name, None) for field in fields(cls) if field.name != "grid"
        }
        given["packed"] = is_packed(getattr(options, "layout", "heads"))
        return cls(None if options.grid is None else parse_grid(options.grid), **given)

    def model_size(self) -> Size | None:
        tokens = self.grid[0] * self.grid[1] if self.grid else self.length
        return None if tokens is None else Size(tokens, self.grid, self.batch or 1)

    def fixed_size(self, variant: Variant, kind: GraphKind) -> Size | None:
        rope = variant.rope
        if self.grid and not rope.two_dimensional:
            raise RequestError(f"{variant.label} has no grid.", "Use --length N.")
        if self.length and rope.kind == "grid":
            raise RequestError(f"{variant.label} takes a grid, not a length.", "Use --grid HxW.")
        has_prefix = rope.kind == "grid" and kind == "apply"
        if self.prefix_tokens and not has_prefix:
            raise RequestError("--prefix-tokens is for DINOv3 and TarFlow apply graphs.", "Leave it out.")
        prefix = variant.prefix_tokens if self.prefix_tokens is None else self.prefix_tokens
        tokens = self.grid[0] * self.grid[1] + (prefix if has_prefix else 0) if self.grid else self.length
        if tokens is None:
            return None
        if kind == "tables":
            return Size(tokens, self.grid, 1 if rope.two_dimensional else self.batch or 1)
        return Size(tokens, self.grid, self.batch or 1, *self._heads(variant))

    def packing(self, variant: Variant) -> Packing | None:
        return Packing(*self._heads(variant)) if self.packed else None

    def _heads(self, variant: Variant) -> tuple[int, int]:
        heads = self.heads or variant.heads
        return heads, self.kv_heads or min(variant.kv_heads, heads)


def is_packed(layout: str) -> bool:
    return choose("layout", layout, ("heads", "packed")) == "packed"


def asked_sizes(options: SweepOptions) -> list[Size]:
    """Ascending. Each is tried at a batch above 1 where that is cheap."""
    grid = options.grid
    length = options.length
    one_pair = isinstance(grid, tuple) and all(isinstance(side, int) for side in grid)
    extents: set[tuple[int, Grid | None]] = {(in_range("--length", each), None) for each in several(length)}
    extents |= {(h * w, (h, w)) for h, w in map(parse_grid, several([grid] if one_pair else grid))}
    return [
        Size(tokens, each, 2 if tokens <= 1024 else 1)
        for tokens, each in sorted(extents, key=lambda e: (e[0], e[1] or ()))
    ]


def require_whole_blocks(size: Size, merge: int) -> None:
    if size.grid and any(side % merge for side in size.grid):
        raise RequestError(
            f"The model merges patches in blocks of {merge}x{merge}, which do not fill {size}.",
            f"Make each side a multiple of {merge}.",
        )


def require_sizes_suit(
    sizes: list[Size], two_dimensional: bool, signature: Signature | None = None, in_one_step: bool = False
) -> None:
    """A decoder with a fixed number of tokens takes any multiple of that, in as many steps."""
    for size in sizes:
        if bool(size.grid) != two_dimensional:
            wanted = "--grid HxW" if two_dimensional else "--length N"
            raise RequestError(f"The model does not take {size}.", f"Use {wanted}.")
        fitted = signature.fitted(size) if signature else size
        in_steps = signature and signature.decodes and not in_one_step and not size.tokens % fitted.tokens
        require_whole_blocks(size, signature.merge if signature else 1)
        if (fitted.tokens, fitted.grid) != (size.tokens, size.grid) and not in_steps:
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
    """The sizes to fix the file at."""
    size = sizes.model_size()
    if size is None:
        if target.static and not signature.static:
            option = "--grid HxW" if signature.two_dimensional else "--length N"
            option = f"{option} and --past N" if signature.decodes else option
            raise RequestError(f"Target {target.name} takes fixed sizes only.", f"Add {option}.")
        return None
    if signature.takes_grid:
        raise RequestError(
            "The file takes its grid as an input, so its sizes cannot be fixed.",
            "Export it again with --grid.",
        )
    require_sizes_suit([size], signature.two_dimensional, signature, in_one_step=True)
    if sizes.batch and (fitted := signature.fitted(size)).batch != sizes.batch:
        raise RequestError(f"The file's batch is fixed at {fitted.batch}.", "Leave out --batch.")
    own = signature.fixed("past")
    if sizes.past and not signature.decodes:
        raise RequestError(
            "--past is the length of a decoder's cache, and the file takes none.", "Leave it out."
        )
    if sizes.past and own not in (None, sizes.past):
        raise RequestError(f"The file's past is fixed at {own}.", "Leave out --past.")
    if signature.decodes and not (sizes.past or own):
        raise RequestError(
            "The file is a decoder, and with its past fixed at 0 it could not generate.",
            "Add --past N: the most tokens that come before a step.",
        )
    return Step(signature.fitted(size), past=sizes.past or own or 0)
