"""Makes a typer command out of a dataclass of options from request/options.py."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from rope_export.cli.terminal import showing_stages
from rope_export.core.errors import RequestError
from rope_export.request.options import REPORTS, Option

REPORT_HELP = {
    "json": "Write a JSON report; - prints it.",
    "junit": "Write JUnit XML.",
    "markdown": "Write a summary for CI.",
    "html": "Write one page.",
}
VERBOSE = typer.Option("--verbose", "-v", help="List every case, and show the stack behind a finding.")


class OneValueEach(TyperCommand):
    """A command that refuses an option which takes one value and is given several times.

    Otherwise the last value wins, and a run would pass for one that was never checked.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser's last result lists a parameter once for each time that it was given.
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for parameter in given:
            is_repeated = given.count(parameter) > 1
            if is_repeated and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise RequestError(
                    f"{parameter.opts[0]} takes one value, and was given several.", "Give it once."
                )
        return super().parse_args(ctx, args)


def command(name: str, options: type, reports: Sequence[str] = tuple(REPORT_HELP)) -> Callable[..., None]:
    """Return the function that typer calls for a command.

    Args:
        name: The command's name. It runs the function `name` of the module `rope_export.api.<name>`, which
            it imports only then, so that `--help` starts at once.
        options: The dataclass whose fields are the command's arguments, and whose docstring is its help.
        reports: The kinds of report that the command offers.
    """

    def run(verbose: bool = False, **given: Any) -> None:
        # These imports take seconds, so the spinner starts before them.
        with showing_stages():
            from rope_export.cli.reporting import judge

            module = importlib.import_module(f"rope_export.api.{name}")
        function = getattr(module, name)
        destinations = {kind: given.pop(kind) for kind in reports}
        sources = given.pop("sources", None) or []
        keywords = {key: _split_at_commas(value) for key, value in given.items() if value not in (None, [])}

        judge(
            partial(function, *sources, **keywords),
            destinations,
            keywords.get("output"),
            verbose,
            given["force"],
        )

    parameters = list(_parameters(options))
    for kind in reports:
        option = typer.Option(f"--{kind}", metavar="FILE", help=REPORT_HELP[kind], rich_help_panel=REPORTS)
        parameters.append(_parameter(kind, Path | None, option, None))
    parameters.append(_parameter("verbose", bool, VERBOSE, False))

    # typer reads the command's options, name and help from these attributes.
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__ = name
    run.__doc__ = options.__doc__
    return run


def _parameters(options: type) -> Iterator[inspect.Parameter]:
    """Yield a parameter for each field that is annotated with an `Option`, the keyword-only ones last."""
    for field in sorted(fields(options), key=lambda field: bool(field.kw_only)):
        if get_origin(field.type) is not Annotated:
            continue

        option: Option = get_args(field.type)[1]
        if option.positional:
            info = typer.Argument(metavar=option.metavar, help=option.help, show_default=False)
        else:
            info = typer.Option(
                *option.flags, metavar=option.metavar, help=option.help, rich_help_panel=option.panel
            )

        if field.default is MISSING:
            yield _parameter(field.name, option.type, info, inspect.Parameter.empty)
        else:
            # `run` does not pass None on, so the API's own default applies in the place of a tuple.
            default = None if isinstance(field.default, tuple) else field.default
            yield _parameter(field.name, option.type | None, info, default)


def _parameter(name: str, value_type: Any, info: Any, default: Any) -> inspect.Parameter:
    """Return a parameter as typer reads it. `info` is a `typer.Argument` or a `typer.Option`."""
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, info]
    )


def _split_at_commas(value: Any) -> Any:
    """Split the strings of a list, so that `--dtype fp16,bf16` means `--dtype fp16 --dtype bf16`."""
    if not (isinstance(value, list) and isinstance(value[0], str)):
        return value
    words = []
    for text in value:
        words.extend(text.split(","))
    return words
