"""The errors that the loaders of the different libraries have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rope_export.core.errors import RequestError, brief, summary


@contextmanager
def explaining_load_errors(cause: str, remedy: str) -> Iterator[None]:
    """Turn whatever the block raises into a RequestError that starts with `cause`, unless it is one."""
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # safetensors and each model raise their own kinds
        raise RequestError(f"{cause} {summary(error)}", remedy) from error


def require_whole_checkpoint(missing_keys: Iterable[str]) -> None:
    """Raise RequestError if the checkpoint lacked any of the model's weights."""
    if missing := sorted(missing_keys):
        raise RequestError(
            f"The checkpoint lacks {brief(missing)}.", "Give a whole checkpoint of this model."
        )
