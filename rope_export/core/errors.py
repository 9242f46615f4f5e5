"""A request that cannot be carried out (exit status 2), and a graph that a runtime cannot run."""

import difflib
import importlib
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir


class RequestError(Exception):
    """Bad input, or a missing provider or package. It carries the cause and the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"

    def within(self, place: object) -> "RequestError":
        return type(self)(f"{place}: {self.cause}", self.remedy)


class UnsupportedError(RequestError):
    """The input is sound, but this target, provider or model family cannot express it."""


class OutputIsInputError(RequestError):
    """The run reads a file that it was to replace, so it must end before anything is written."""


def missing_extra(need: str, package: str, extra: str) -> RequestError:
    return RequestError(
        f"{need} needs {package}, which is not installed.",
        f"Install the `{extra}` extra: pip install '.[{extra}]' in the rope-export checkout.",
    )


def importing(package: str, need: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except Exception as error:  # a package whose own dependencies are broken raises what they do
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise missing_extra(need, package, extra) from error
        raise RequestError(
            f"{need} needs {package}, which cannot be imported. {summary(error)}",
            "Install the packages that it needs, in versions that suit your torch.",
        ) from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a word that is none of the choices."""
    choices = list(choices)
    match = nearest(word, choices)
    return f"Did you mean {match!r}?" if match else f"Choose from: {', '.join(choices)}."


def choose(option: str, word: str, choices: Iterable[str]) -> str:
    """The choice that `word` names, in any case."""
    choices = list(choices)
    if (choice := word.strip().lower()) not in choices:
        raise RequestError(f"Unknown {option} {brief(word)}.", suggest(word, choices))
    return choice


def brief(value: object) -> str:
    """A user's value, short enough for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 120
    return shortener.repr(value)


def root_cause(error: BaseException) -> str:
    """The exporter wraps the real error in several of its own. The innermost two say what and where."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    told = " ".join(summary(each) for each in reversed(chain[1:][-2:] or chain))
    return told.replace(" See the stack trace for more information.", "")


def summary(error: BaseException) -> str:
    """Another library's exception on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 500 else text[:500] + '...'}"


def as_request_error(error: Exception) -> RequestError:
    """Explain any error that ends a run without a verdict."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, OSError | MemoryError):
        return RequestError(
            f"The system reported an error. {summary(error)}",
            "Check the machine's memory, and its room for TMPDIR and the outputs.",
        )
    return RequestError(
        f"The run could not be finished. {summary(error)}",
        "If the input is sound, report this to rope-export, with the stack that --verbose shows.",
    )


class RunError(Exception):
    """The runtime reported that it cannot load or run the graph."""


class FallbackError(RunError):
    """A node was given to the CPU instead of the provider."""


class Fp16OverflowError(RunError):
    """A value is past the range of fp16, and an output changes with it."""

    def __init__(self, message: str, node: "ir.Node") -> None:
        super().__init__(message)
        self.node = node


class CrashError(RunError):
    """The runtime crashed or hung."""


class NotRunError(Exception):
    """A scenario cannot be tried. The message completes "It was not run because ..."."""


class ModelLimitError(NotRunError):
    """The reference is shown to have no answer there, so the graph needs none."""


class ModelRaisedError(NotRunError):
    """The eager model raised an error. That alone does not show that the size lies past its limits."""

    def __init__(self, message: str, rejects_input: bool) -> None:
        super().__init__(message)
        # Whether it is the kind of error with which code turns down its arguments.
        self.rejects_input = rejects_input
