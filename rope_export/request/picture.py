"""Turns the user's own picture into example inputs for an image model and its file."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rope_export.core.errors import RequestError, summary
from rope_export.core.images import NAMED, RGB, Normalization
from rope_export.core.sizes import Size
from rope_export.onnx_files.example_inputs import Examples
from rope_export.onnx_files.interface.signature import Role, Signature
from rope_export.request.options import PictureOptions
from rope_export.sources.preprocessing import own_normalization
from rope_export.system.protection import will_read
from rope_export.verification.against import Against

# Unless the file fixes its size, a picture is scaled to this many patches along its longer side.
LONGER_SIDE = 32
NOT_FOR_PICTURES = "--image is for a model that takes one RGB image.", "Use --inputs FILE.npz."
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")


def read_picture(options: PictureOptions) -> Image.Image | None:
    """Return the picture of --image, upright and in RGB. Raises RequestError if it cannot be read."""
    if options.image is None:
        return None
    if options.inputs is not None:
        raise RequestError("--image and --inputs both give an example.", "Give one of them.")
    will_read([options.image])
    try:
        with Image.open(options.image, formats=FORMATS) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I;16"):
                # Pillow would clip such levels to white.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RequestError(
            f"{os.fspath(options.image)} cannot be read as a picture. {summary(error)}",
            f"Give a file in {', '.join(FORMATS)}.",
        ) from error


def picture_examples(
    picture: Image.Image, options: PictureOptions, source: object, against: Against, signature: Signature
) -> Examples:
    """Return the picture as the file's input, scaled and normalised for it.

    Args:
        picture: What `read_picture` gave.
        options: The command's options.
        source: The model's name, whose preprocessor may say how to normalise.
        against: The model.
        signature: The file's inputs.

    Raises:
        RequestError: There is no model with weights, or it takes no RGB image.
    """
    from rope_export.backbones.inputs import Image as ImageInputs
    from rope_export.backbones.inputs import RawImage

    if against.backbone is None:
        raise RequestError("--image compares with a model's own outputs.", "Name its weights with --against.")
    inputs = against.backbone.inputs
    pixels = signature.having(Role.PIXELS)
    if not isinstance(inputs, ImageInputs) or inputs.channels != RGB or len(pixels) != 1:
        raise RequestError(*NOT_FOR_PICTURES)

    rows, columns = (max(round(LONGER_SIDE * side / max(picture.size)), 1) for side in picture.size[::-1])
    size = signature.fitted(Size(rows * columns, (rows, columns)))
    assert size.grid is not None
    height, width = np.multiply(size.grid, signature.patch_size) + size.remainder
    shown = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))

    array = np.moveaxis(shown, -1, 0).astype(np.float32)
    if not isinstance(inputs, RawImage):
        offset, scale = _normalization(source).offset_and_scale()
        array = (array - offset) * scale
    batch = np.repeat(array[None], size.batch, axis=0)
    [info] = pixels
    arrays = {info.name: np.moveaxis(batch, 1, -1) if info.has_channels_last else batch}
    return Examples(Path(options.image or "").name, arrays, shown)


def _normalization(source: object) -> Normalization:
    # Both sides get the same pixels, so the usual numbers serve for a model that states none.
    return own_normalization(source) or NAMED["imagenet"]
