"""A user's own example inputs, from --inputs FILE.npz."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RequestError, brief, summary
from rope_export.core.sizes import MAX_ELEMENTS
from rope_export.system.protection import will_read

SAVE_THEM = "Save them by name, as in numpy.savez('inputs.npz', pixel_values=array)."
MAX_BYTES = 8 * MAX_ELEMENTS


@dataclass(frozen=True, eq=False)
class Examples:
    file: str
    arrays: Arrays
    # `[height, width, 3]` in uint8, if they were made from a picture.
    picture: np.ndarray | None = None

    @property
    def label(self) -> str:
        return f"the inputs in {self.file}" if self.picture is None else f"the picture {self.file}"

    def refusal(self, cause: str, remedy: str = SAVE_THEM) -> RequestError:
        """Return an error that names the file, for the caller to raise."""
        return RequestError(f"{self.file}: {cause}", remedy)


def read_examples(file: str | os.PathLike[str] | None) -> Examples | None:
    """Read the named arrays of an .npz file, with floats as fp32. Return None if no file is given.

    Raises:
        RequestError: The file is too large or unreadable, or holds anything but named, finite numbers.
    """
    if file is None:
        return None
    examples = Examples(Path(file).name, {})
    will_read([Path(file)])
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(zip_info.file_size for zip_info in archive.infolist()) > MAX_BYTES:
                raise examples.refusal(f"It holds over {MAX_BYTES:,} bytes.", "Give a smaller batch.")
        with np.load(file, allow_pickle=False) as arrays:
            examples.arrays.update(arrays)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise examples.refusal(f"It cannot be read as .npz. {summary(error)}") from error

    # numpy calls the first unnamed array arr_0.
    if not examples.arrays or "arr_0" in examples.arrays:
        raise examples.refusal("It holds no named arrays.")
    for name, array in examples.arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub" or not array.size:
            raise examples.refusal(f"{brief(name)} is empty, or is not an array of numbers.")
        if array.dtype.kind == "f":
            # numpy's float64 is seldom meant, and the eager model is in fp32.
            examples.arrays[name] = array.astype(np.float32)
        if not np.isfinite(examples.arrays[name]).all():
            raise examples.refusal(f"{brief(name)} holds NaN or Inf.", "Give finite values.")
    return examples
