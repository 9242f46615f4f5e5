"""The errors that layers share, and helpers that word their messages.

A RequestError is a request that cannot be carried out (exit status 2). A RunError is a graph that a runtime
cannot run. A NotRunError is a scenario that cannot be tried.
"""

import difflib
import importlib
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

# A message quotes at most this many characters of a user's value, and of another library's error.
MAX_VALUE_LENGTH = 120
MAX_SUMMARY_LENGTH = 500


class RequestError(Exception):
    """Bad input, or a missing provider or package. It carries the cause and the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"

    def within(self, place: object) -> "RequestError":
        """Return the same error, with the place where it arose before its cause."""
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
    """Import and return an optional package.

    Args:
        package: The module to import.
        need: What needs it, as the subject of the message.
        extra: The extra of rope-export that installs it.

    Raises:
        RequestError: It is not installed, or cannot be imported.
    """
    try:
        return importlib.import_module(package)
    except Exception as error:  # A package whose own dependencies are broken raises what they do.
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise missing_extra(need, package, extra) from error
        raise RequestError(
            f"{need} needs {package}, which cannot be imported. {summary(error)}",
            "Install the packages that it needs, in versions that suit your torch.",
        ) from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, if any is close."""
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return matches[0] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a remedy for a word that is none of the choices."""
    choices = list(choices)
    match = nearest(word, choices)
    return f"Did you mean {match!r}?" if match else f"Choose from: {', '.join(choices)}."


def choose(option: str, word: str, choices: Iterable[str]) -> str:
    """Return the choice that `word` names, in upper or lower case, or raise RequestError about `option`."""
    choices = list(choices)
    choice = word.strip().lower()
    if choice not in choices:
        raise RequestError(f"Unknown {option} {brief(word)}.", suggest(word, choices))
    return choice


def brief(value: object) -> str:
    """Return a user's value, short enough for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = MAX_VALUE_LENGTH
    shortener.maxother = MAX_VALUE_LENGTH
    return shortener.repr(value)


def root_cause(error: BaseException) -> str:
    """Summarise the error's two innermost causes, or the error itself if it has none.

    The exporter wraps the real error in several of its own. The innermost two say what and where.
    """
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    causes = chain[1:]
    innermost = causes[-2:] if causes else [error]
    text = " ".join(summary(cause) for cause in reversed(innermost))
    return text.replace(" See the stack trace for more information.", "")


def summary(error: BaseException) -> str:
    """Return another library's exception on one line."""
    text = " ".join(str(error).split())
    if len(text) > MAX_SUMMARY_LENGTH:
        text = text[:MAX_SUMMARY_LENGTH] + "..."
    return f"{type(error).__name__}: {text}"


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
