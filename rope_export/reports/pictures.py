"""Draws the HTML report's pictures and heat maps, each as a PNG inside the page."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rope_export.verdict.figures import FeatureView, LayerErrors, MaskPair

LIGHT = (240, 245, 251)
DARK = (31, 95, 168)
RED = (198, 40, 40)
GREY = (196, 200, 206)
# The darkest patch of a map of similarities is at least this far from 1, so that rounding looks faint.
LEAST_DISSIMILARITY = 1e-4
MOST_TICKS = 7
PHOTO_QUALITY = 85


@dataclass(frozen=True)
class HeatMap:
    """A picture with a pixel for each cell. Each tick is a share of its axis, with its label."""

    source: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_label: str
    y_label: str


def as_source(pixels: np.ndarray, is_photo: bool = False) -> str:
    """Return `[rows, columns, 3]` pixels as a data URL."""
    kind = "jpeg" if is_photo else "png"
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, kind, quality=PHOTO_QUALITY)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _shaded(shares: np.ndarray) -> np.ndarray:
    """Return light to dark blue for 0 to 1, red beyond that, and grey for NaN."""
    amounts = np.nan_to_num(shares).clip(0, 1)[..., None]
    colours = (1 - amounts) * LIGHT + amounts * DARK
    colours[shares > 1] = RED
    colours[np.isnan(shares)] = GREY
    return colours


def _ticks(labels: Sequence[object]) -> list[tuple[float, str]]:
    """Return ticks at the middles of some of the cells."""
    cells = range(0, len(labels), math.ceil(len(labels) / MOST_TICKS))
    return [((cell + 0.5) / len(labels), f"{labels[cell]:,}") for cell in cells]


def grid_map(shares: Sequence[Sequence[float]]) -> HeatMap:
    cells = np.array(shares)
    rows, columns = (_ticks(range(length)) for length in cells.shape)
    return HeatMap(as_source(_shaded(cells)), columns, rows, "Column of patches", "Row")


def layer_map(errors: LayerErrors) -> HeatMap:
    layers = sorted(errors.shares)
    octaves = range(max(octave for shares in errors.shares.values() for octave in shares) + 1)
    cells = np.array([[errors.shares[layer].get(octave, np.nan) for octave in octaves] for layer in layers])
    first_positions = [2**octave // 2 for octave in octaves]
    return HeatMap(
        as_source(_shaded(cells)), _ticks(first_positions), _ticks(layers), "From position", "Layer"
    )


def mask_maps(pair: MaskPair) -> dict[str, HeatMap]:
    """Return the model's mask, and the file's with red wherever it differs."""
    in_file = _shaded(pair.in_file)
    in_file[np.abs(pair.in_file - pair.in_model) == 1] = RED
    return {
        side: HeatMap(as_source(colours), _ticks(pair.keys), _ticks(pair.queries), "Key", "Query")
        for side, colours in (("The model", _shaded(pair.in_model)), ("The file", in_file))
    }


def least_similarity(views: Sequence[FeatureView]) -> float:
    """Return the similarity that is drawn darkest. The providers share it, so that their maps compare."""
    return min(1 - LEAST_DISSIMILARITY, *(float(view.similarity.min()) for view in views))


def similarity_source(view: FeatureView, least: float) -> str:
    return as_source(_shaded(((1 - view.similarity) / (1 - least)).clip(0, 1)))
