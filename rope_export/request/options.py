"""Every option, declared once. A command's class gives both its Python keywords and its command line."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

from rope_export.core.sizes import Grid
from rope_export.system.api_lock import exclusive

if TYPE_CHECKING:
    from rope_export.backbones.loading.resolve import Model
else:
    Model = Any

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
Result = TypeVar("Result")
File = str | os.PathLike[str]
Progress = Callable[[int, int], None]

SOURCE_HELP = "A built-in's name, a spec file, a config.json or its folder, or a Hugging Face id."
MODEL_HELP = "A transformers, timm or diffusers folder or id, Meta's DINOv3 .pth, or file.py:function."
BENCH_HELP = "A model (a folder, id or file.py:function), or a RoPE (a built-in, spec or config.json)."
FORCE_HELP = "Replace a file that is not an earlier output of the same kind. Never an input."
FILE_TARGET = "portable"
# optimum, transformers.js and onnxruntime-genai all run a folder's files in onnxruntime.
FOLDER_TARGET = "onnxruntime"
DEFAULT_TARGETS = f"Default: {FILE_TARGET}, and for a folder {FOLDER_TARGET}."
FOLDER_OUTPUT_HELP = "A name that ends in / or is a folder gets a whole folder."
MODEL = "Model"
GRAPH = "Graph"
SIZES = "Sizes"
REPORTS = "Reports"


@dataclass(frozen=True)
class Option:
    """How the command line takes an option."""

    metavar: str
    help: str
    panel: str | None = None
    type: Any = str
    flags: tuple[str, ...] = ()
    positional: bool = False


def taking(
    options: Callable[Keywords, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Return a decorator that makes a function of one options object take that object's fields."""

    def decorate(function: Callable[[Options], Result]) -> Callable[Keywords, Result]:
        @exclusive
        @functools.wraps(function)
        def with_keywords(*args: Keywords.args, **kwargs: Keywords.kwargs) -> Result:
            return function(options(*args, **kwargs))

        returned = inspect.signature(function).return_annotation
        with_keywords.__signature__ = inspect.signature(options).replace(return_annotation=returned)  # type: ignore[attr-defined]
        return with_keywords

    return decorate


def _size(help: str) -> Option:
    return Option("N", help, SIZES, int)


SourceArgument = Annotated[File, Option("SOURCE", SOURCE_HELP, positional=True)]
SourcesArgument = Annotated[
    Sequence[File], Option("[SOURCE]...", SOURCE_HELP, type=list[str], positional=True)
]
OutputOption = Annotated[File, Option("FILE", "The ONNX file to write.", type=Path, flags=("--output", "-o"))]
AGAINST_HELP = (
    "Compare the RoPE with that of a config.json, spec file or built-in; the outputs too, "
    "with a Hugging Face "
    "folder or id that has weights, or with file.py:function."
)
AgainstOption = Annotated[Model | None, Option("SOURCE", AGAINST_HELP)]
MinSnrOption = Annotated[
    float | None, Option("DB", "The least signal-to-noise ratio of a quantized file's outputs.", MODEL, float)
]
PastOption = Annotated[int | None, _size("The fixed length of a decoder's cache.")]
ImageSizeOption = Annotated[str | Grid | None, Option("HxW", "Fix every size, at this many pixels.", SIZES)]
TargetsOption = Annotated[
    str | Sequence[str],
    Option("NAME", f"What the graph may contain; several allowed. {DEFAULT_TARGETS}", GRAPH, list[str]),
]
TargetOption = Annotated[str | None, Option("NAME", f"What the graph may contain. {DEFAULT_TARGETS}", GRAPH)]
DTypeOption = Annotated[str, Option("TYPE", "fp32, fp16 or bf16.", GRAPH)]
LayoutOption = Annotated[
    str,
    Option("NAME", "heads, or packed: q and k as their projections give them.", GRAPH),
]
GraphOption = Annotated[str, Option("KIND", "apply rotates q and k; tables gives cos and sin.", GRAPH)]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    provider: Annotated[
        str | None,
        Option("NAME", "Where the graph runs. `show` lists them. Default: cpu, and the target's own tool."),
    ] = None
    part: Annotated[str | None, Option("NAME", "text or vision.", GRAPH)] = None
    force: Annotated[bool, Option("", FORCE_HELP, type=bool, flags=("--force",))] = False


@dataclass(frozen=True, kw_only=True)
class GateOptions(RunOptions):
    target: Annotated[str | None, Option("NAME", "What the graph may contain. `show` lists them.", GRAPH)] = (
        FILE_TARGET
    )
    chip: Annotated[str | None, Option("NAME", ("For a vendor's tool, such as rk3576, sm8650 or sm120."))] = (
        None
    )
    max_position: Annotated[
        int | None,
        Option(
            "N",
            "The last position that you need. Default: the context; for lookups, 131071 at least.",
            GRAPH,
            int,
        ),
    ] = None
    ignore: Annotated[
        str | Iterable[str],
        Option("CODE", "List findings of this code, but do not fail on them.", REPORTS, list[str]),
    ] = ()
    require: Annotated[
        str | Iterable[str],
        Option(
            "EVIDENCE",
            "Fail without this: rules, runs, rope, outputs, or the target's tool.",
            REPORTS,
            list[str],
        ),
    ] = ()


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    revision: Annotated[
        str | None, Option("NAME", "A branch, tag or commit of a Hugging Face id.", MODEL)
    ] = None
    subfolder: Annotated[str | None, Option("NAME", "Where the model is in its id or folder.", MODEL)] = None
    inputs: Annotated[File | None, Option("FILE.npz", "Your own example inputs, by name.", MODEL, Path)] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class PictureOptions(ModelOptions):
    normalize: Annotated[
        str | None,
        Option(
            "HOW",
            "The graph normalises RGB from 0 to 255 by imagenet, satellite, config, or MEANS/STDS.",
            MODEL,
        ),
    ] = None
    image: Annotated[
        File | None,
        Option("FILE", "Compare on your own picture too. --html shows its features.", MODEL, Path),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LayerOptions:
    layer_type: Annotated[str | None, Option("NAME", "Such as full_attention.", GRAPH)] = None


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    grid: Annotated[
        str | Grid | Iterable[str | Grid] | None, Option("HxW", "Grids of patches to try.", SIZES, list[str])
    ] = None
    length: Annotated[int | Iterable[int] | None, Option("N", "Token counts to try.", SIZES, list[int])] = (
        None
    )


@dataclass(frozen=True, kw_only=True)
class OneSizeOptions:
    grid: Annotated[str | Grid | None, Option("HxW", "Fix every size, at this grid of patches.", SIZES)] = (
        None
    )
    length: Annotated[int | None, _size("Fix every size, at this many tokens.")] = None


@dataclass(frozen=True, kw_only=True)
class FixedSizeOptions(OneSizeOptions):
    batch: Annotated[int | None, _size("The fixed batch. Default: 1.")] = None


@dataclass(frozen=True)
class VerifyOptions(SweepOptions, LayerOptions, GateOptions):
    """Build, export, inspect, run and diff. With no source: every built-in."""

    sources: SourcesArgument = ()
    _: KW_ONLY
    dtype: Annotated[
        str | Iterable[str] | None,
        Option("TYPE", "fp32, fp16 or bf16; several allowed. Default: all.", GRAPH, list[str]),
    ] = None
    graph: GraphOption = "apply"
    layout: LayoutOption = "heads"
    # It is called with the number of graphs that are done, and their total.
    progress: Progress | None = None


@dataclass(frozen=True)
class ExportOptions(FixedSizeOptions, LayerOptions, GateOptions):
    """Write one graph, once it has passed that same verification."""

    source: SourceArgument
    output: OutputOption
    _: KW_ONLY
    dtype: DTypeOption = "fp32"
    graph: GraphOption = "apply"
    layout: LayoutOption = "heads"
    heads: Annotated[int | None, _size("The fixed query heads. Default: the source's, or 1.")] = None
    kv_heads: Annotated[int | None, _size("The fixed key heads. Default: the source's.")] = None
    prefix_tokens: Annotated[
        int | None, _size("The fixed class and register tokens. Default: the source's, or 0.")
    ] = None
    test_data: Annotated[
        File | None, Option("DIR", "Also write inputs and expected outputs, for the device.")
    ] = None


@dataclass(frozen=True)
class BackboneOptions(PictureOptions, FixedSizeOptions, GateOptions):
    """Make a whole model's RoPE exportable, export the model, and verify it."""

    model: Annotated[Model, Option("MODEL", MODEL_HELP, positional=True)]
    output: Annotated[
        File | None,
        Option("PATH", f"Keep the ONNX file, if it passes. {FOLDER_OUTPUT_HELP}", flags=("--output", "-o")),
    ] = None
    _: KW_ONLY
    target: TargetOption = None
    quantize: Annotated[str | None, Option("TYPE", "Quantize the weights to int4 or int8.", GRAPH)] = None
    min_snr: MinSnrOption = None
    dtype: DTypeOption = "fp32"
    cache: Annotated[
        bool, Option("", "Write a decoder that takes and returns its cache.", GRAPH, bool, ("--cache",))
    ] = False
    past: PastOption = None
    image_size: ImageSizeOption = None
    layers: Annotated[
        int | str | Iterable[int | str],
        Option(
            "N,...", "Give these layers of an image model as feature maps, counted from 0.", MODEL, list[str]
        ),
    ] = ()
    random_weights: Annotated[
        bool,
        Option(
            "",
            "Allow writing a model that has no weights, with random ones.",
            MODEL,
            bool,
            ("--random-weights",),
        ),
    ] = False


@dataclass(frozen=True)
class CheckOptions(PictureOptions, SweepOptions, LayerOptions, GateOptions):
    """Gate a model's folder against its config.json, or ONNX files against what --against names."""

    file: Annotated[
        File | Sequence[File],
        Option("MODEL...", "Folders, Hugging Face ids or ONNX files.", type=list[Path], positional=True),
    ]
    against: AgainstOption = None
    _: KW_ONLY
    target: TargetsOption = ()  # type: ignore[assignment]
    min_snr: MinSnrOption = None
    image_size: Annotated[
        str | Grid | Iterable[str | Grid] | None, Option("HxW", "Images to try, in pixels.", SIZES, list[str])
    ] = None
    rope_only: Annotated[
        bool,
        Option(
            "",
            "Compare the RoPE alone. No weights are read, and they may be absent.",
            type=bool,
            flags=("--rope-only",),
        ),
    ] = False


@dataclass(frozen=True)
class FixOptions(PictureOptions, FixedSizeOptions, LayerOptions, GateOptions):
    """Repair the RoPE of an ONNX file or a folder, or extend its context. Write it once that is proven."""

    file: Annotated[
        File, Option("MODEL", "A folder, a Hugging Face id or an ONNX file.", type=Path, positional=True)
    ]
    output: Annotated[File, Option("PATH", "The file or the folder to write.", flags=("--output", "-o"))]
    _: KW_ONLY
    target: TargetOption = None
    against: AgainstOption = None
    min_snr: MinSnrOption = None
    past: PastOption = None
    image_size: ImageSizeOption = None
    same_weights: Annotated[
        bool,
        Option(
            "",
            "The file's weights are the model's, not reordered or scaled to suit its RoPE. "
            "A pairing or an amplitude is then mended from a config alone.",
            type=bool,
            flags=("--same-weights",),
        ),
    ] = False


AgainstOptions = CheckOptions | FixOptions


@dataclass(frozen=True)
class BenchOptions(OneSizeOptions, LayerOptions, RunOptions):
    """Time a whole model, or a RoPE alone, beside the stock export. With no source: the standard RoPEs."""

    sources: Annotated[
        Sequence[File], Option("[SOURCE]...", BENCH_HELP, type=list[str], positional=True)
    ] = ()
    _: KW_ONLY
    dtype: DTypeOption = "fp32"
    target: Annotated[
        str | Sequence[str],
        Option(
            "NAME",
            "For a whole model; several allowed. Default: fused, onnxruntime and genai.",
            GRAPH,
            list[str],
        ),
    ] = ()
    rope_only: Annotated[
        bool, Option("", "Time only the RoPE of a folder or id.", type=bool, flags=("--rope-only",))
    ] = False
    threads: Annotated[int, Option("N", "The threads of each graph on the CPU.", type=int)] = 1
    seconds: float = 3.0
    progress: Progress | None = None


def several(value: object) -> list:
    """Return the values of an option that takes one value or many, as a list."""
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [value]
