"""Loads a MODEL of the form `file.py:function`. The user's own file runs, since they named it."""

import importlib.util
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import nn

from rope_export.backbones.inputs import Inputs
from rope_export.core.errors import RequestError, brief, suggest, summary
from rope_export.system.protection import watching_reads, will_read

RETURN_THIS = "Return the model and its inputs, such as `return model, rope_export.Image(patch_size=16)`."


def run_function(path: Path, name: str) -> tuple[nn.Module, Inputs | None]:
    """Run a Python file, call its function `name`, and return the model with its inputs if it gave any.

    Raises:
        RequestError: The file or the function is missing, raises, or returns something else.
    """
    if not path.is_file():
        raise RequestError(f"There is no file {path}.", "Check the path.")

    spec = importlib.util.spec_from_file_location(f"rope_export_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    namespace = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = namespace
    # The file may import its neighbours, as when Python runs it.
    sys.path.append(str(path.resolve().parent))

    will_read([path])
    with watching_reads():
        try:
            # The seed makes a model with random weights the same in every run.
            with torch.random.fork_rng([]), redirect_stdout(sys.stderr):
                torch.manual_seed(0)
                spec.loader.exec_module(namespace)
                result = getattr(namespace, name)() if hasattr(namespace, name) else None
        except (Exception, SystemExit) as error:
            raise RequestError(
                f"Running it raised {summary(error)}", "Run that function by itself to see where it fails."
            ) from error

    if not hasattr(namespace, name):
        functions = [key for key, value in vars(namespace).items() if callable(value)]
        raise RequestError(f"The file defines no {brief(name)}.", suggest(name, functions))
    module, inputs = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(module, nn.Module) or not isinstance(inputs, Inputs | None):
        raise RequestError(f"It returned {brief(result)}.", RETURN_THIS)
    return module, inputs
