"""The commands. Each imports what it needs when it runs, so that `--help` and `explain` start at once."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

import rope_export
from rope_export.cli import options as o
from rope_export.cli import terminal
from rope_export.cli.terminal import say
from rope_export.core.codes import CODES, parse_code
from rope_export.core.errors import RequestError

app = typer.Typer(
    help="Export rotary position embeddings to ONNX, and prove that the graph is right.\n\n"
    "Exit status: 0 passed, 1 a check failed, 2 the request could not be carried out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def verify(
    sources: o.Sources = None,
    dtype: o.DTypes = None,
    provider: o.Provider = "cpu",
    target: o.Target = "portable",
    graph: o.Graph = "apply",
    part: o.Part = None,
    layer_type: o.LayerType = None,
    max_position: o.MaxPosition = None,
    grid: o.Grids = None,
    length: o.Lengths = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    ignore: o.Ignore = None,
    verbose: o.Verbose = False,
) -> None:
    """Build, export, inspect, run and diff. With no source: every built-in."""
    from rope_export.cli.results import judge

    judge(
        lambda progress: rope_export.verify(
            *sources or [],
            dtype=o.split(dtype),
            provider=provider,
            target=target,
            graph=graph,
            grid=o.split(grid),
            length=length,
            part=part,
            layer_type=layer_type,
            max_position=max_position,
            ignore=o.split(ignore),
            progress=progress,
        ),
        {"json": json, "junit": junit, "markdown": markdown, "html": html},
        sources or [],
        verbose=verbose,
    )


@app.command()
def export(
    source: o.Source,
    output: o.Output,
    dtype: o.DType = "fp32",
    provider: o.Provider = "cpu",
    target: o.Target = "portable",
    graph: o.Graph = "apply",
    part: o.Part = None,
    layer_type: o.LayerType = None,
    max_position: o.MaxPosition = None,
    grid: o.Grid = None,
    length: o.Length = None,
    batch: o.Batch = None,
    heads: o.Heads = None,
    kv_heads: o.KvHeads = None,
    prefix_tokens: o.PrefixTokens = None,
    test_data: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Also write inputs and expected outputs, for the device."),
    ] = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    ignore: o.Ignore = None,
) -> None:
    """Write one graph, once it has passed that same verification."""
    from rope_export.cli.results import judge

    judge(
        lambda _: rope_export.export(
            source,
            output,
            dtype=dtype,
            provider=provider,
            target=target,
            graph=graph,
            grid=grid,
            length=length,
            batch=batch,
            heads=heads,
            kv_heads=kv_heads,
            prefix_tokens=prefix_tokens,
            part=part,
            layer_type=layer_type,
            max_position=max_position,
            ignore=o.split(ignore),
            test_data=test_data,
        ),
        {"json": json, "junit": junit, "markdown": markdown, "html": html},
        [source],
        output,
    )


@app.command()
def show(
    source: Annotated[str | None, typer.Argument(metavar="[SOURCE]", help=o.SOURCE_HELP)] = None,
    part: o.Part = None,
    layer_type: o.LayerType = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the RoPE as a spec file.")
    ] = None,
) -> None:
    """What a source resolves to, and which defaults applied. With no source: the built-ins and targets."""
    from rope_export.cli.showing import show_catalogue, show_source

    if source is not None:
        show_source(source, part, layer_type, output)
    elif output is not None:
        raise RequestError("-o writes one source's spec file.", "Name the source.")
    else:
        show_catalogue()


@app.command()
def backbone(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=o.MODEL_HELP, show_default=False)],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Keep the ONNX file, if it passes.")
    ] = None,
    dtype: o.DType = "fp32",
    provider: o.Provider = "cpu",
    target: o.Target = "portable",
    part: o.Part = None,
    max_position: o.MaxPosition = None,
    grid: o.Grid = None,
    length: o.Length = None,
    batch: o.Batch = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    ignore: o.Ignore = None,
) -> None:
    """Make a whole model's RoPE exportable, export the model, and verify it."""
    from rope_export.cli.results import judge

    judge(
        lambda _: rope_export.backbone(
            model,
            output,
            dtype=dtype,
            provider=provider,
            target=target,
            part=part,
            grid=grid,
            length=length,
            batch=batch,
            max_position=max_position,
            ignore=o.split(ignore),
        ),
        {"json": json, "junit": junit, "markdown": markdown, "html": html},
        [model],
        output,
    )


@app.command()
def check(
    file: o.File,
    against: o.Against = None,
    provider: o.Provider = "cpu",
    target: o.Target = "portable",
    part: o.Part = None,
    grid: o.Grids = None,
    length: o.Lengths = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    ignore: o.Ignore = None,
) -> None:
    """Gate an ONNX file that something else wrote. Only --against compares numbers."""
    from rope_export.cli.results import judge

    judge(
        lambda _: rope_export.check(
            file,
            against=against,
            provider=provider,
            target=target,
            part=part,
            grid=o.split(grid),
            length=length,
            ignore=o.split(ignore),
        ),
        {"json": json, "junit": junit, "markdown": markdown, "html": html},
        [file, against or file],
    )


@app.command()
def fix(
    file: o.File,
    output: o.Output,
    against: o.Against = None,
    provider: o.Provider = "cpu",
    target: o.Target = "portable",
    part: o.Part = None,
    max_position: o.MaxPosition = None,
    grid: o.Grid = None,
    length: o.Length = None,
    batch: o.Batch = None,
    json: o.Json = None,
    junit: o.Junit = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    ignore: o.Ignore = None,
) -> None:
    """Repair the RoPE inside an ONNX file, and write it once the repair is proven."""
    from rope_export.cli.results import judge

    judge(
        lambda _: rope_export.fix(
            file,
            output,
            against=against,
            provider=provider,
            target=target,
            part=part,
            grid=grid,
            length=length,
            batch=batch,
            max_position=max_position,
            ignore=o.split(ignore),
        ),
        {"json": json, "junit": junit, "markdown": markdown, "html": html},
        [file, against or file],
        output,
    )


@app.command()
def bench(
    sources: o.Sources = None,
    dtype: o.DType = "fp32",
    provider: o.Provider = "cpu",
    part: o.Part = None,
    layer_type: o.LayerType = None,
    grid: o.Grid = None,
    length: o.Length = None,
    json: o.Json = None,
) -> None:
    """Time our graphs beside the stock export. With no source: four standard pieces of work."""
    from rope_export.api.benching import bench
    from rope_export.cli.results import judge

    judge(
        lambda progress: bench(
            *sources or [],
            dtype=dtype,
            provider=provider,
            grid=grid,
            length=length,
            part=part,
            layer_type=layer_type,
            progress=progress,
        ),
        {"json": json},
        sources or [],
    )


@app.command()
def explain(
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="A finding's code.")] = None,
) -> None:
    """What a finding means, why it matters, and how to mend it. With no code: all of them."""
    screen = terminal.console()
    if code is None:
        terminal.table(screen, ["Code", "Meaning"], ((each.name, each.meaning) for each in CODES.values()))
        return
    found = parse_code(code)
    say(screen, f"{found.name} ({found.severity}): {found.meaning}", "bold")
    say(screen, f"Why it matters: {found.why}")
    say(screen, f"How to mend it: {found.remedy}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rope-export")
    except RequestError as error:
        screen = terminal.console(stderr=True)
        say(screen, f"error: {error.cause}", "bold red")
        for line in error.remedy.splitlines():
            say(screen, line)
        sys.exit(2)
