"""Options as checked values. Bad ones are refused here, before any work is done."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import onnx_ir as ir

from rope_export.core.errors import RequestError, choose
from rope_export.core.packing import Packing
from rope_export.core.sizes import MAX_HEADS, Grid, Size, in_range, parse_grid, parse_max_position
from rope_export.core.targets import Target, parse_target
from rope_export.graphs.plan import GraphKind
from rope_export.onnx_files.interface.signature import Signature
from rope_export.onnx_files.precision import computes_in_fp16
from rope_export.request.options import GateOptions, OneSizeOptions, SweepOptions
from rope_export.runtimes.providers import (
    FP16_DEVICE,
    PROVIDERS,
    TRUE_FP16,
    Provider,
    available_provider,
    on_chip,
)
from rope_export.sources.variant import Variant
from rope_export.verdict.codes import parse_ignored
from rope_export.verdict.decision import verdict
from rope_export.verdict.obligations import ROPE_ONLY, Command, Request, obligations, parse_required
from rope_export.verdict.observations import Observations
from rope_export.verdict.results import Report, Subject, ToolRun

if TYPE_CHECKING:
    from rope_export.verification.against import Against


@dataclass(frozen=True)
class Gate:
    """What a graph is held to, and where it runs."""

    target: Target
    provider: Provider
    max_position: int | None
    ignored: list[str]
    required: tuple[str, ...] = ()
    # The target's own tools that run as well. If none does, the one that cannot, and why in a few words.
    vendors: tuple[Provider, ...] = ()
    not_run: tuple[ToolRun, ...] = ()
    lacks_tool: str = ""

    @classmethod
    def of(cls, options: GateOptions, target_name: str | None = None) -> Self:
        target = parse_target(target_name or options.target)
        asked = available_provider(options.provider or "cpu")
        provider, *own = on_chip([asked, *(PROVIDERS[name] for name in target.providers)], options.chip)
        # The CPU's run has given the numbers that a compiler's stand-in would.
        vendors = [replace(each, stand_in=None) for each in own if each.is_installed and not options.provider]
        gate = cls(
            target,
            provider,
            parse_max_position(options.max_position),
            parse_ignored(options.ignore),
            parse_required(several(options.require)),
            tuple(vendors),
        )
        if target.operators is None or vendors or provider.name in target.providers:
            return gate
        if not own:
            return replace(gate, lacks_tool=f"{target.name} has none that runs here")
        tool = own[0]
        remark = "--provider names another" if tool.is_installed else f"run `rope-export install {tool.name}`"
        not_run = ToolRun(tool.name, tool.tool, "not_run", remark=remark)
        return replace(gate, not_run=(not_run,), lacks_tool=remark if tool.is_installed else "not installed")

    def judge(
        self,
        command: Command,
        observed: Observations,
        subject: Subject,
        further: Sequence[Provider] = (),
        against: "Against | None" = None,
        rope_only: bool = False,
    ) -> Report:
        """Give the verdict on one graph. Without `against`, it is one of the RoPE alone, held to float64."""
        has_tool = self.target.operators is not None
        request = Request(
            command,
            lacks_rope=against.lacks_rope if against else "",
            lacks_attention=against.lacks_attention if against else "a graph of the RoPE alone has none",
            lacks_outputs=against.lacks_outputs if against else "",
            rope_only=rope_only,
            providers=tuple(each.name for each in further),
            lacks_tool=ROPE_ONLY if rope_only and has_tool else self.lacks_tool,
            fp16_device=self.fp16_device,
            has_max_position=self.max_position is not None,
            required=self.required,
        )
        report = verdict(obligations(request), observed, subject, self.ignored)
        report.tools += () if rope_only else self.not_run
        return report

    def further_providers(self, model: ir.Model) -> list[Provider]:
        """For a whole model: true fp16 wherever a device would compute so, and the vendor's tools."""
        numbers = self.provider.stand_in or self.provider
        if self.fp16_device:
            emulations = [] if numbers is FP16_DEVICE else [FP16_DEVICE]
        else:
            emulations = [TRUE_FP16] if numbers.name == "cpu" and computes_in_fp16(model) else []
        return [*emulations, *self.vendors]

    @property
    def static(self) -> bool:
        return self.target.static or self.provider.static

    @property
    def fp16_device(self) -> bool:
        return self.target.runs_in_fp16 or self.provider.fp16_only


@dataclass(frozen=True)
class Shape:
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
            each.name: getattr(options, each.name, None) for each in fields(cls) if each.name != "grid"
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


def several(value: object) -> list:
    """An option that takes one value or many."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def asked_sizes(options: SweepOptions) -> list[Size]:
    """Ascending. Each is tried at a batch above 1 where that is cheap."""
    grid, length = options.grid, options.length
    one_pair = isinstance(grid, tuple) and all(isinstance(side, int) for side in grid)
    extents: set[tuple[int, Grid | None]] = {(in_range("--length", each), None) for each in several(length)}
    extents |= {(h * w, (h, w)) for h, w in map(parse_grid, several([grid] if one_pair else grid))}
    return [
        Size(tokens, each, 2 if tokens <= 1024 else 1)
        for tokens, each in sorted(extents, key=lambda e: (e[0], e[1] or ()))
    ]


def require_runnable(signature: Signature, provider: Provider) -> None:
    if provider.static and not signature.static:
        raise RequestError(
            f"Provider {provider.name} runs fixed sizes only, and the file's are dynamic.",
            "Fix them with `rope-export fix` and --grid or --length.",
        )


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
