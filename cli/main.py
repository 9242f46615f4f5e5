"""The commands. Each imports what it needs when it runs, so that `--help` and `explain` start at once."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from rope_export.api import options
from rope_export.cli import terminal
from rope_export.cli.commands import command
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


app.command()(command("verify", options.VerifyOptions))
app.command()(command("export", options.ExportOptions))


@app.command()
def show(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help=f"{options.SOURCE_HELP} Or FILE.onnx.")
    ] = None,
    part: Annotated[str | None, typer.Option(metavar="NAME", help="text or vision.")] = None,
    layer_type: Annotated[str | None, typer.Option(metavar="NAME", help="Such as full_attention.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the RoPE as a spec file.")
    ] = None,
) -> None:
    """The RoPE of a source or of an ONNX file. With neither: the built-ins, targets and providers."""
    from rope_export.cli.showing import show_catalogue, show_source

    if source is not None:
        show_source(source, part, layer_type, output)
    elif output is not None:
        raise RequestError("-o writes one source's spec file.", "Name the source.")
    else:
        show_catalogue()


app.command()(command("backbone", options.BackboneOptions))
app.command()(command("check", options.CheckOptions))
app.command()(command("fix", options.FixOptions))
app.command()(command("bench", options.BenchOptions, reports=["json"]))


@app.command()
def install(
    providers: Annotated[list[str], typer.Argument(metavar="PROVIDER...", help="`show` lists them.")],
) -> None:
    """Set up a vendor's tool from pinned versions, in a folder of its own."""
    from rope_export.api.install import install

    screen = terminal.console()
    for provider in providers:
        install(provider, lambda line: say(screen, line))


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
