"""Options, defined once so that each means the same on every command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SOURCE_HELP = "A built-in's name, a spec file, a config.json or its folder, or a Hugging Face id."
MODEL_HELP = "A Hugging Face folder or id, or file.py:function."
GRAPH, SIZES, REPORTS = "Graph", "Sizes", "Reports"

Source = Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Sources = Annotated[list[str] | None, Argument(metavar="[SOURCE]...", help=SOURCE_HELP, show_default=False)]
File = Annotated[Path, Argument(metavar="FILE", help="An ONNX file.", show_default=False)]
Against = Annotated[str | None, Option(metavar="MODEL", help=f"Compare with this model. {MODEL_HELP}")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")]
Provider = Annotated[str, Option(metavar="NAME", help="Where the graph runs: cpu, cuda, qnn or openvino.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="List every case, not only each graph's worst.")]

DType = Annotated[str, Option(metavar="TYPE", help="fp32, fp16 or bf16.", rich_help_panel=GRAPH)]
DTypes = Annotated[
    list[str] | None,
    Option(metavar="TYPE", help="fp32, fp16 or bf16; several allowed. Default: all.", rich_help_panel=GRAPH),
]
Target = Annotated[
    str, Option(metavar="NAME", help="What the graph may contain. `show` lists them.", rich_help_panel=GRAPH)
]
Graph = Annotated[
    str,
    Option(metavar="KIND", help="apply rotates q and k; tables gives cos and sin.", rich_help_panel=GRAPH),
]
Part = Annotated[str | None, Option(metavar="NAME", help="text or vision.", rich_help_panel=GRAPH)]
LayerType = Annotated[
    str | None, Option(metavar="NAME", help="Such as full_attention.", rich_help_panel=GRAPH)
]
MaxPosition = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The last valid position. Default: the context, 131071 at least.",
        rich_help_panel=GRAPH,
    ),
]

Grids = Annotated[list[str] | None, Option(metavar="HxW", help="Grids to try.", rich_help_panel=SIZES)]
Lengths = Annotated[list[int] | None, Option(metavar="N", help="Token counts to try.", rich_help_panel=SIZES)]
Grid = Annotated[
    str | None, Option(metavar="HxW", help="Fix every size, at this grid.", rich_help_panel=SIZES)
]
Length = Annotated[
    int | None, Option(metavar="N", help="Fix every size, at this many tokens.", rich_help_panel=SIZES)
]
Batch = Annotated[int | None, Option(metavar="N", help="The fixed batch. Default: 1.", rich_help_panel=SIZES)]
Heads = Annotated[
    int | None,
    Option(metavar="N", help="The fixed query heads. Default: the source's, or 1.", rich_help_panel=SIZES),
]
KvHeads = Annotated[
    int | None, Option(metavar="N", help="The fixed key heads. Default: the source's.", rich_help_panel=SIZES)
]
PrefixTokens = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The fixed class and register tokens. Default: the source's, or 0.",
        rich_help_panel=SIZES,
    ),
]

Json = Annotated[
    Path | None,
    Option("--json", metavar="FILE", help="Write a JSON report; - prints it.", rich_help_panel=REPORTS),
]
Html = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write one page.", rich_help_panel=REPORTS)
]
Junit = Annotated[
    Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML.", rich_help_panel=REPORTS)
]
Markdown = Annotated[
    Path | None, Option("--markdown", metavar="FILE", help="Write a summary for CI.", rich_help_panel=REPORTS)
]
Ignore = Annotated[
    list[str] | None,
    Option(
        metavar="CODE", help="List findings of this code, but do not fail on them.", rich_help_panel=REPORTS
    ),
]


def split(values: list[str] | None) -> list[str]:
    """`--dtype fp16 --dtype bf16` and `--dtype fp16,bf16` mean the same."""
    return [word for value in values or [] for word in value.split(",")]
