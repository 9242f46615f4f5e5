"""transformers' `rope_parameters`: which keys each type takes, and the schedule that they give."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rope_export.core import schedules
from rope_export.core.errors import RequestError, brief, choose
from rope_export.core.schedules import Dynamic, Fixed, Schedule, Switched, frozen, ladder
from rope_export.core.sizes import MAX_POSITIONS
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
Weight = Annotated[float, Field(ge=0, le=1e3)]


class Parameters(Document):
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
    mscale: Weight | None = None
    mscale_all_dim: Weight | None = None
    truncate: bool | None = None
    short_factor: list[Factor] | None = None
    long_factor: list[Factor] | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    mrope_section: (
        Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=3, max_length=3)] | None
    ) = None


def complete(table: Mapping[str, Any], max_length: int | None, prefix: str) -> dict[str, Any]:
    """The parameters, checked, with upstream's defaults filled in."""
    values = Parameters.parse(table, prefix).model_dump(exclude_none=True)
    rope_type = values["rope_type"] = choose(f"{prefix}rope_type", values["rope_type"], TYPE_KEYS)
    required, optional = TYPE_KEYS[rope_type]
    for key in required:
        if key not in values:
            raise RequestError(f"{prefix}{key} is missing, and {rope_type} needs it.", "Add it.")
    for key, value in values.items():
        if key not in (*COMMON_KEYS, *required, *optional):
            users = [name for name, keys in TYPE_KEYS.items() if key in (*keys[0], *keys[1])]
            raise RequestError(
                f"{prefix}{key} = {brief(value)} means nothing to rope_type = {rope_type!r}.",
                f"Remove it, or set rope_type to {' or '.join(users)}.",
            )

    def model_length() -> int:
        if max_length is None:
            raise RequestError(f"max_position_embeddings is missing, and {rope_type} needs it.", "Add it.")
        return max_length

    if rope_type == "dynamic":
        model_length()
    elif ORIGINAL in optional and ORIGINAL not in values:
        values[ORIGINAL] = model_length()
    if rope_type == "proportional":
        values.setdefault("factor", 1.0)
    if rope_type == "yarn":
        amplitude = schedules.yarn_amplitude(
            values["factor"], values.get("mscale"), values.get("mscale_all_dim")
        )
        values.setdefault("attention_factor", amplitude)
        values.setdefault("truncate", True)
        values |= {"beta_fast": values.get("beta_fast") or 32.0, "beta_slow": values.get("beta_slow") or 1.0}
        _require_below(values, "beta_slow", "beta_fast", prefix)
    if rope_type == "longrope" and "attention_factor" not in values:
        values["factor"] = values.get("factor") or model_length() / values[ORIGINAL]
        values["attention_factor"] = schedules.longrope_amplitude(values["factor"], values[ORIGINAL])
    if rope_type == "llama3":
        _require_below(values, "low_freq_factor", "high_freq_factor", prefix)
    return {key: values[key] for key in Parameters.model_fields if key in values}


def context_of(max_length: int | None, parameters: Mapping[str, Any]) -> int | None:
    """Return the number of positions that a model with these RoPE parameters is meant for."""
    rope_type = parameters.get("rope_type")
    factor = parameters.get("factor") or 1
    if rope_type == "dynamic" and max_length:
        # Dynamic scaling only starts where max_position_embeddings ends.
        return min(int(max_length * max(factor, 2)), MAX_POSITIONS)
    if rope_type == "yarn" and (original := parameters.get(ORIGINAL) or max_length):
        # Model cards add YaRN to a config, and leave max_position_embeddings at the original length.
        return min(max(max_length or 0, int(original * factor)), MAX_POSITIONS)
    return max_length


def schedule_of(values: Mapping[str, Any], pairs: int, max_length: int | None, prefix: str) -> Schedule:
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
                        f"{prefix}{key} = {brief(values[key])} has {len(values[key])} entries.",
                        f"Give {pairs}: one for each rotated pair.",
                    )
            base = ladder(theta, pairs)
            return Switched(
                frozen(base / values["short_factor"]), frozen(base / values["long_factor"]), original
            )
        case "yarn":
            ramp = values["beta_fast"], values["beta_slow"], values["truncate"]
            return Fixed(frozen(schedules.yarn(theta, pairs, factor, original, *ramp)), factor)
        case "llama3":
            band = values["low_freq_factor"], values["high_freq_factor"]
            return Fixed(frozen(schedules.llama3(theta, pairs, factor, original, *band)), factor)
        case "proportional":
            return Fixed(
                frozen(schedules.proportional(theta, pairs, factor, values["partial_rotary_factor"]))
            )
        case _:
            return Fixed(frozen(ladder(theta, pairs) / factor))


def _require_below(values: Mapping[str, Any], low: str, high: str, prefix: str) -> None:
    if values[low] > values[high]:
        raise RequestError(
            f"{prefix}{low} = {values[low]} is above {high} = {values[high]}.", f"Make {high} the larger."
        )
