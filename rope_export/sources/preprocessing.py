"""Reads how a model's own preprocessor normalises an image."""

import os
from pathlib import Path

from rope_export.core.errors import RequestError
from rope_export.core.images import FROM_CONFIG, RGB, WHITE, Normalization
from rope_export.sources.checkpoint import commit_of
from rope_export.sources.config_file import json_object
from rope_export.sources.hub import fetch
from rope_export.sources.resolve import config_document, config_path
from rope_export.sources.text_file import read_text

PREPROCESSOR_CONFIG = "preprocessor_config.json"


def own_normalization(source: object) -> Normalization | None:
    """Return the normalisation of a folder or id, or None if it states none. Raises RequestError."""
    document = config_document(source)
    if document is None or not isinstance(source, str | os.PathLike):
        return None
    timm_settings = document.get("pretrained_cfg")
    if isinstance(timm_settings, dict) and "mean" in timm_settings:
        return Normalization.of(timm_settings["mean"], timm_settings.get("std"))

    name = os.fspath(source)
    config = config_path(name)
    path: Path | None = config.with_name(PREPROCESSOR_CONFIG)
    if not os.path.exists(name):
        path = fetch(name, PREPROCESSOR_CONFIG, commit_of(name, config))
    if path is None or not path.exists():
        return None

    settings = json_object(read_text(path))
    factor = settings.get("rescale_factor", 1 / WHITE) if settings.get("do_rescale", True) else 1
    if not isinstance(factor, float) or round(factor * WHITE, 4) != 1:
        raise RequestError(f"{path} does not divide its pixels by {WHITE}.", "Give the numbers themselves.")
    if not settings.get("do_normalize", True):
        return Normalization((0.0,) * RGB, (1.0,) * RGB)
    return Normalization.of(settings.get("image_mean"), settings.get("image_std"))


def asked_normalization(how: str, source: object) -> Normalization:
    """Return what --normalize names for this model. Raises RequestError if that cannot be read."""
    if how != FROM_CONFIG:
        return Normalization.parse(how)
    normalization = own_normalization(source)
    if normalization is None:
        raise RequestError(
            "The model's files do not say how its images are normalised.",
            "DINOv3's models need --normalize imagenet, or satellite if they are named SAT.",
        )
    return normalization
