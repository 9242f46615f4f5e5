"""The commands. Each imports what it needs when it runs, so that `--help` and `explain` start at once."""

import atexit
import gc
import io
import os
import sys
import traceback
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rope_export.cli import terminal
from rope_export.cli.commands import OneValueEach, command
from rope_export.cli.older_reports import withdraw_reports
from rope_export.cli.supervisor import CrashedError, supervised
from rope_export.cli.terminal import say
from rope_export.core.errors import RequestError, as_request_error
from rope_export.request import options
from rope_export.system.garbage_collector import collector_slowed
from rope_export.verdict.codes import CODES, parse_code

app = typer.Typer(
    help="Export rotary position embeddings to ONNX, and prove that the graph is right.\n\n"
    "Exit status: 0 passed, 1 a check failed, 2 the request could not be carried out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(terminal.console(), f"rope-export {metadata.version('rope-export')}")
        raise typer.Exit


@app.callback()
def _before_any(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


app.command(cls=OneValueEach)(command("verify", options.VerifyOptions))
app.command(cls=OneValueEach)(command("export", options.ExportOptions))


@app.command(cls=OneValueEach)
def show(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help=f"{options.SOURCE_HELP} Or FILE.onnx.")
    ] = None,
    part: Annotated[str | None, typer.Option(metavar="NAME", help="text or vision.")] = None,
    layer_type: Annotated[str | None, typer.Option(metavar="NAME", help="Such as full_attention.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the RoPE as a spec file.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help=options.FORCE_HELP)] = False,
) -> None:
    """The RoPE of a source or of an ONNX file. With neither: the built-ins, targets and providers."""
    from rope_export.cli.show import show_catalogue, show_source

    if source is not None:
        show_source(source, part, layer_type, output, force)
    elif output is not None:
        raise RequestError("-o writes one source's spec file.", "Name the source.")
    else:
        show_catalogue()


app.command(cls=OneValueEach)(command("backbone", options.BackboneOptions))
app.command(cls=OneValueEach)(command("check", options.CheckOptions))
app.command(cls=OneValueEach)(command("fix", options.FixOptions))
app.command(cls=OneValueEach)(command("bench", options.BenchOptions, reports=["json"]))


@app.command(cls=OneValueEach)
def install(
    providers: Annotated[list[str], typer.Argument(metavar="PROVIDER...", help="`show` lists them.")],
) -> None:
    """Set up a vendor's tool from pinned versions, in a folder of its own."""
    from rope_export.api.install import install

    screen = terminal.console()
    for provider in providers:
        install(provider, lambda line: say(screen, line))


@app.command(cls=OneValueEach)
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


def main() -> NoReturn:
    # After `2>&-`, the next file that is opened would take the place of standard error.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    try:
        sys.exit(supervised(_run))
    except CrashedError as error:
        remedy = "A runtime may have crashed on a damaged file, or memory may have run out."
        _refuse(RequestError(f"The run was ended by {error}.", remedy))
    except OSError as error:
        _refuse(as_request_error(error))


def _run() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # torch's idle threads would spin, and two runs on the same cores would each take several times as long.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Otherwise Python ends by taking torch apart, object by object.
    atexit.register(gc.freeze)
    try:
        withdraw_reports(sys.argv[1:], "The run did not finish, or its command line was wrong.")
        with collector_slowed():
            app(prog_name="rope-export")
    except SystemExit as ending:
        # rich ends with status 1 where the reader of --help has left.
        raise SystemExit(0 if isinstance(ending.__context__, BrokenPipeError) else ending.code) from None
    except Exception as error:  # whatever it is, it is no verdict
        if {"-v", "--verbose"} & set(sys.argv):
            # The frames alone, since some messages hold a whole graph.
            for line in "".join(traceback.format_tb(error.__traceback__)).splitlines():
                say(terminal.console(stderr=True), line)
        _refuse(as_request_error(error))
    raise AssertionError("typer always exits")


def _refuse(error: RequestError) -> NoReturn:
    with suppress(RequestError, OSError):
        withdraw_reports(sys.argv[1:], str(error))
    with suppress(OSError):
        screen = terminal.console(stderr=True)
        say(screen, f"error: {error.cause}", "bold red")
        for line in error.remedy.splitlines():
            say(screen, line)
    # Python would flush it again, and end with status 120.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(2)
