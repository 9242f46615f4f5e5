"""Checks transformers' `rope_parameters`, fills in their defaults, and gives their frequency schedule."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rope_export.core import schedules
from rope_export.core.errors import RequestError, brief, choose
from rope_export.core.schedules import Dynamic, Fixed, Schedule, Switched, frozen, ladder
from rope_export.core.sizes import MAX_POSITIONS, counted
from rope_export.sources.validation import Document, Factor, Length, Theta, Whole

ORIGINAL = "original_max_position_embeddings"
COMMON_KEYS = ("rope_type", "rope_theta", "partial_rotary_factor", "mrope_section")
YARN_KEYS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# rope_type: (required keys, optional keys)
TYPE_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), (ORIGINAL,)),
    "yarn": (("factor",), (ORIGINAL, *YARN_KEYS)),
    "longrope": (("short_factor", "long_factor"), (ORIGINAL, "factor", "attention_factor")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (ORIGINAL,)),
    "proportional": ((), ("factor",)),
    "axial": ((), ("factor",)),
}
YARN_BETA_FAST = 32.0
YARN_BETA_SLOW = 1.0
Mscale = Annotated[float, Field(ge=0, le=1e3)]


class Parameters(Document):
    """Every key that `rope_parameters` may hold, with the values that it may have."""

    misplaced: ClassVar[Mapping[str, str]] = {
        "type": "Its name is now rope_type.",
        "mrope_interleaved": 'Remove it and set a model_type that interleaves, such as "qwen3_vl".',
        "max_position_embeddings": "Move it above [rope_parameters].",
        "model_type": "Move it above [rope_parameters].",
        "head_dim": "Move it above [rope_parameters].",
    }
    rope_type: str = "default"
    rope_theta: Theta = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    factor: Factor | None = None
    original_max_position_embeddings: Length | None = None
    attention_factor: Annotated[float, Field(ge=1e-2, le=1e2)] | None = None
    beta_fast: Annotated[float, Field(ge=0, le=1e9)] | None = None
    beta_slow: Annotated[float, Field(ge=0, le=1e9)] | None = None
    mscale: Mscale | None = None
    mscale_all_dim: Mscale | None = None
    truncate: bool | None = None
    short_factor: list[Factor] | None = None
    long_factor: list[Factor] | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    mrope_section: (
        Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=3, max_length=3)] | None
    ) = None


def complete(table: Mapping[str, Any], max_length: int | None, prefix: str) -> dict[str, Any]:
    """Check the parameters, and return them with transformers' defaults filled in.

    Args:
        table: The rope_parameters of one layer type.
        max_length: The model's max_position_embeddings, if it has one.
        prefix: What messages put before a key, such as "rope_parameters.".

    Raises:
        RequestError: A key is missing, unknown or meaningless for the rope_type, or a value is not valid.
    """
    values = Parameters.parse(table, prefix).model_dump(exclude_none=True)
    rope_type = choose(f"{prefix}rope_type", values["rope_type"], TYPE_KEYS)
    values["rope_type"] = rope_type
    _require_keys_of_type(values, prefix)

    _, optional = TYPE_KEYS[rope_type]
    if rope_type == "dynamic":
        _require_length(max_length, rope_type)
    elif ORIGINAL in optional and ORIGINAL not in values:
        values[ORIGINAL] = _require_length(max_length, rope_type)

    if rope_type == "proportional":
        values.setdefault("factor", 1.0)
    elif rope_type == "yarn":
        _complete_yarn(values, prefix)
    elif rope_type == "longrope" and "attention_factor" not in values:
        if not values.get("factor"):
            values["factor"] = _require_length(max_length, rope_type) / values[ORIGINAL]
        values["attention_factor"] = schedules.longrope_amplitude(values["factor"], values[ORIGINAL])
    elif rope_type == "llama3":
        _require_below(values, "low_freq_factor", "high_freq_factor", prefix)

    # The keys come in the same order, whatever the table's was.
    return {key: values[key] for key in Parameters.model_fields if key in values}


def _require_keys_of_type(values: Mapping[str, Any], prefix: str) -> None:
    """Refuse parameters that lack a key which their rope_type needs, or hold one that it does not take."""
    rope_type = values["rope_type"]
    required, optional = TYPE_KEYS[rope_type]
    for key in required:
        if key not in values:
            raise RequestError(f"{prefix}{key} is missing, and {rope_type} needs it.", "Add it.")

    for key, value in values.items():
        if key not in (*COMMON_KEYS, *required, *optional):
            raise RequestError(
                f"{prefix}{key} = {brief(value)} means nothing to rope_type = {rope_type!r}.",
                f"Remove it, or set rope_type to {' or '.join(_types_taking(key))}.",
            )


def _types_taking(key: str) -> list[str]:
    return [name for name, (required, optional) in TYPE_KEYS.items() if key in (*required, *optional)]


def _require_length(max_length: int | None, rope_type: str) -> int:
    if max_length is None:
        raise RequestError(f"max_position_embeddings is missing, and {rope_type} needs it.", "Add it.")
    return max_length


def _complete_yarn(values: dict[str, Any], prefix: str) -> None:
    amplitude = schedules.yarn_amplitude(values["factor"], values.get("mscale"), values.get("mscale_all_dim"))
    values.setdefault("attention_factor", amplitude)
    values.setdefault("truncate", True)
    # A beta of 0 gets the default too.
    values["beta_fast"] = values.get("beta_fast") or YARN_BETA_FAST
    values["beta_slow"] = values.get("beta_slow") or YARN_BETA_SLOW
    _require_below(values, "beta_slow", "beta_fast", prefix)


def context_of(max_length: int | None, parameters: Mapping[str, Any]) -> int | None:
    """Return the number of positions that a model with these RoPE parameters is meant for."""
    rope_type = parameters.get("rope_type")
    factor = parameters.get("factor") or 1
    if rope_type == "dynamic" and max_length:
        # Dynamic scaling only starts where max_position_embeddings ends.
        return min(int(max_length * max(factor, 2)), MAX_POSITIONS)

    original = parameters.get(ORIGINAL) or max_length
    if rope_type == "yarn" and original:
        # Model cards add YaRN to a config, and leave max_position_embeddings at the original length.
        return min(max(max_length or 0, int(original * factor)), MAX_POSITIONS)
    return max_length


def schedule_of(values: Mapping[str, Any], pairs: int, max_length: int | None, prefix: str) -> Schedule:
    """Return the frequency schedule that the parameters give.

    Args:
        values: The parameters, as `complete` returns them.
        pairs: The number of channel pairs that rotate.
        max_length: The model's max_position_embeddings, if it has one.
        prefix: What messages put before a key.

    Raises:
        RequestError: The parameters do not suit this number of pairs.
    """
    theta = values["rope_theta"]
    factor = values.get("factor", 1.0)
    original = values.get(ORIGINAL, 0)
    match values["rope_type"]:
        case "dynamic":
            assert max_length is not None
            if pairs < 2:
                raise RequestError("dynamic is undefined for one rotated pair.", "Rotate 4 channels or more.")
            return Dynamic(theta, pairs, factor, max_length)
        case "longrope":
            for key in ("short_factor", "long_factor"):
                if len(values[key]) != pairs:
                    raise RequestError(
                        f"{prefix}{key} = {brief(values[key])} has {counted(len(values[key]), 'value')}.",
                        f"Give {pairs}: one for each rotated pair.",
                    )
            base = ladder(theta, pairs)
            short_frequencies = frozen(base / values["short_factor"])
            long_frequencies = frozen(base / values["long_factor"])
            return Switched(short_frequencies, long_frequencies, original)
        case "yarn":
            ramp = values["beta_fast"], values["beta_slow"], values["truncate"]
            return Fixed(frozen(schedules.yarn(theta, pairs, factor, original, *ramp)), factor)
        case "llama3":
            band = values["low_freq_factor"], values["high_freq_factor"]
            return Fixed(frozen(schedules.llama3(theta, pairs, factor, original, *band)), factor)
        case "proportional":
            fraction = values["partial_rotary_factor"]
            return Fixed(frozen(schedules.proportional(theta, pairs, factor, fraction)))
        case _:
            return Fixed(frozen(ladder(theta, pairs) / factor))


def _require_below(values: Mapping[str, Any], low: str, high: str, prefix: str) -> None:
    if values[low] > values[high]:
        raise RequestError(
            f"{prefix}{low} = {values[low]} is above {high} = {values[high]}.", f"Make {high} the larger."
        )
