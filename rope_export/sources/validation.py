"""Validates the tables of spec files and configs, with errors that name the key, the value and the remedy."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rope_export.core.errors import RequestError, brief, suggest
from rope_export.core.sizes import MAX_HEADS, MAX_POSITIONS

MAX_HEAD_DIM = 2048
MAX_NESTING = 32


def whole_if_integral(value: object) -> object:
    """Turn a float such as 64.0 into an int, and return any other value as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Whole = Annotated[int, BeforeValidator(whole_if_integral)]
Heads = Annotated[Whole, Field(ge=1, le=MAX_HEADS)]
Length = Annotated[Whole, Field(ge=2, le=MAX_POSITIONS)]
Theta = Annotated[float, Field(gt=1, le=1e30)]
Factor = Annotated[float, Field(ge=1e-3, le=1e9)]


class Document(BaseModel):
    """A table whose keys and values are checked strictly. A subclass declares them as its fields."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)
    # This gives the remedy for each key that people put here but that belongs elsewhere.
    misplaced: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, table: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate a table. Messages put `prefix` before each key.

        Raises:
            RequestError: A key is unknown or missing, or a value is not valid.
        """
        for key, value in table.items():
            if key not in cls.model_fields:
                raise RequestError(
                    f"Unknown key {brief(prefix + key)} = {brief(value)}.",
                    cls.misplaced.get(key) or suggest(key, cls.model_fields),
                )

        try:
            return cls.model_validate(table)
        except ValidationError as error:
            problem = error.errors()[0]
            name, *indices = problem["loc"]
            key = f"{prefix}{name}" + "".join(f"[{index}]" for index in indices)
            if problem["type"] == "missing":
                raise RequestError(f"The key {key} is missing.", "Add it.") from error
            raise RequestError(
                f"{key} = {brief(problem['input'])} is not valid.", f"{problem['msg']}."
            ) from error


def require_shallow(document: object) -> None:
    """Refuse a document whose tables and lists are nested more than `MAX_NESTING` levels deep."""
    level = [document]
    for _ in range(MAX_NESTING + 1):
        children: list[object] = []
        for parent in level:
            if isinstance(parent, dict):
                children.extend(parent.values())
            elif isinstance(parent, list):
                children.extend(parent)
        level = children
    if level:
        raise too_deep()


def too_deep() -> RequestError:
    return RequestError(
        f"The file is nested more than {MAX_NESTING} levels deep.", "Give a spec file or a config.json."
    )
