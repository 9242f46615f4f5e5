"""Decides how many positions a folder's text model is to take after `fix`, and says what has changed."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rope_export.core.errors import RequestError, RunError
from rope_export.core.sizes import MAX_POSITIONS
from rope_export.detect.description import describe
from rope_export.detect.sites import detect_rope
from rope_export.folders.genai_config import GenaiConfig
from rope_export.jobs.repair import RepairJob
from rope_export.onnx_files.onnx_file import OnnxFile
from rope_export.sources.resolve import load
from rope_export.sources.variant import Variant
from rope_export.verdict.results import FoundRope
from rope_export.verification.rope.settings import describe_rope


@dataclass(frozen=True)
class ContextChange:
    # The number of positions, as the folder's settings gave it. None if they did not.
    before: int | None
    after: int
    # Whether linear scaling has stretched it past the config's max_position_embeddings.
    is_stretched: bool = False

    def __str__(self) -> str:
        if self.before is None:
            return f"the range is {self.after:,} positions"
        return f"the range was {self.before:,} positions, and is {self.after:,}"


def context_change(
    job: RepairJob, genai: GenaiConfig | None, own_config: Path | None, has_new_config: bool
) -> ContextChange | None:
    """Return what becomes of a file's context, or None if it has none that can change.

    Args:
        job: The file and its model.
        genai: The config that names the file as its decoder, if there is one.
        own_config: The folder's own config.json for the file, if there is one.
        has_new_config: Whether --against named the model.
    """
    variants = job.against.variants
    if not variants or variants[0].rope.two_dimensional or job.fixed or job.original.signature.capacity:
        return None
    wanted = variants[0].position_range()
    former = _former_rope(own_config, variants[0].part) if has_new_config else variants[0]
    configured = former.context if former else None
    before = genai.context_length if genai else configured

    # The user's own limit has the last word, then a new config's, and then the folder's.
    if job.gate.max_position is not None:
        return ContextChange(before, job.gate.max_position + 1)
    if has_new_config and wanted.is_stated:
        stretched = _stretched_context(job, former, before) if before else 0
        return ContextChange(before, max(stretched, wanted.count), is_stretched=stretched > wanted.count)
    if before:
        return ContextChange(before, before)
    return ContextChange(None, wanted.count) if wanted.is_stated else None


def _stretched_context(job: RepairJob, former: Variant | None, before: int) -> int:
    """Return what linear scaling makes of a context of `before` positions, or 0 if there is no such scaling.

    It leaves max_position_embeddings as it was, so the growth must be read from the change of the factor.
    """
    new, *others = job.against.variants
    factor = _linear_factor(new)
    if others or not factor:
        return 0
    former_factor = _linear_factor(former) if former else None
    growth = factor / former_factor if former_factor else _slowdown(job.original, new)
    return round(min(before * growth, new.position_range().count * factor, MAX_POSITIONS))


def rope_change(job: RepairJob, own_config: Path | None) -> str | None:
    """Say what the RoPE's settings were and are, if they are known and have changed."""
    variants = job.against.variants
    if len(variants) != 1 or "rope_parameters" not in variants[0].spec:
        return None
    after = describe_rope(variants[0].spec["rope_parameters"])
    if former := _former_rope(own_config, variants[0].part):
        before = describe_rope(former.spec.get("rope_parameters", {}))
    elif (found := _first_rope(job.original)) and found.theta:
        before = describe_rope({"rope_theta": found.theta, "rope_type": "default"})
    else:
        return None
    return None if before == after else f"the RoPE had {before}, and has {after}"


def _former_rope(config: Path | None, part: str) -> Variant | None:
    # A config that is being replaced may be the very fault.
    with suppress(RequestError):
        return load(config, part=part)[0] if config else None
    return None


def _linear_factor(variant: Variant) -> float | None:
    parameters = variant.spec.get("rope_parameters", {})
    return parameters["factor"] if parameters.get("rope_type") == "linear" else None


def _slowdown(file: OnnxFile, variant: Variant) -> float:
    """Return how many times faster the file's first pair turns than the model's, or 1 if unknown."""
    found = _first_rope(file)
    if found is None or not found.frequencies:
        return 1
    return round(max(found.frequencies) / variant.rope.schedule.at(1).max(), 2)


def _first_rope(file: OnnxFile) -> FoundRope | None:
    with suppress(RunError):  # The repair meets the same error, and reports it.
        found = detect_rope(file.model, file.feeder)
        return describe(found, found.sites[0]) if found.sites else None
    return None
