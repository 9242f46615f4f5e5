"""Makes a command out of a class of options."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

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
    """Otherwise the last value wins, and a run would pass for one that was never checked."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for parameter in (each for each in given if given.count(each) > 1):
            if not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise RequestError(
                    f"{parameter.opts[0]} takes one value, and was given several.", "Give it once."
                )
        return super().parse_args(ctx, args)


def command(name: str, options: type, reports: Sequence[str] = tuple(REPORT_HELP)) -> Callable[..., None]:
    """It imports the function of that name only when it runs, so that `--help` starts at once."""

    def run(verbose: bool = False, **given: Any) -> None:
        from rope_export.cli.results import judge

        function = getattr(importlib.import_module(f"rope_export.api.{name}"), name)
        destinations = {kind: given.pop(kind) for kind in reports}
        sources = given.pop("sources", None) or []
        keywords = {key: _split(value) for key, value in given.items() if value not in (None, [])}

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
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__ = name
    run.__doc__ = options.__doc__
    return run


def _parameters(options: type) -> Iterator[inspect.Parameter]:
    for each in sorted(fields(options), key=lambda each: bool(each.kw_only)):
        if get_origin(each.type) is not Annotated:
            continue
        option: Option = get_args(each.type)[1]
        if option.positional:
            info = typer.Argument(metavar=option.metavar, help=option.help, show_default=False)
        else:
            info = typer.Option(
                *option.flags, metavar=option.metavar, help=option.help, rich_help_panel=option.panel
            )
        if each.default is MISSING:
            yield _parameter(each.name, option.type, info, inspect.Parameter.empty)
        else:
            yield _parameter(
                each.name, option.type | None, info, None if isinstance(each.default, tuple) else each.default
            )


def _parameter(name: str, kind: Any, info: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _split(value: Any) -> Any:
    """`--dtype fp16 --dtype bf16` and `--dtype fp16,bf16` mean the same."""
    if isinstance(value, list) and isinstance(value[0], str):
        return [word for each in value for word in each.split(",")]
    return value
