"""Puts bases into folders. Each folder holds model.onnx and config.json."""

import shutil
import tarfile
import tempfile
import tomllib
from pathlib import Path

import onnx
from mutation.feeding import CannotFeedError
from mutation.mutants import Mutator

QUANTIZED_OPERATORS = {"MatMulNBits", "MatMulInteger", "DequantizeLinear", "DynamicQuantizeLinear"}


def exported_bases(parent, names=None):
    """Return the folders of the project's own bases, and build those that are not there yet."""
    # Importing torch takes seconds, which the processes that only draw mutants can save.
    from mutation.exports import EXPORTS, export

    folders = [parent / name for name in names or EXPORTS]
    for folder in folders:
        if (folder / "model.onnx").exists():
            continue
        if folder.name not in EXPORTS:
            raise ValueError(f"There is no base {folder.name}. If it is from a corpus, name that too.")
        folder.mkdir(parents=True, exist_ok=True)
        export(folder.name, folder / "model.onnx")
    return folders


def corpus_bases(corpus, parent):
    """Return the folders of a corpus's right files, and the reason for each one that was left out."""
    cases = tomllib.loads((corpus / "cases.toml").read_text())
    folders = []
    left_out = {}
    with tempfile.TemporaryDirectory() as unpacked, tarfile.open(corpus / "files.tar.xz") as archive:
        archive.extractall(unpacked, filter="data")
        for name, case in cases.items():
            if not case["right"]:
                continue
            folder = parent / f"{corpus.resolve().name}-{name}"
            try:
                if not (folder / "model.onnx").exists():
                    copy_case(Path(unpacked), name, case, folder)
                folders.append(folder)
            except CannotFeedError as error:
                shutil.rmtree(folder, ignore_errors=True)
                left_out[folder.name] = str(error)
    return folders, left_out


def copy_case(unpacked, name, case, folder):
    if case.get("only") == "weights" or "part" in case:
        raise CannotFeedError("check needs more than its config")
    model = onnx.load(unpacked / "onnx" / f"{name}.onnx")
    if any(node.op_type in QUANTIZED_OPERATORS for node in model.graph.node):
        raise CannotFeedError("it is quantized")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(unpacked / "models" / case["model"] / "config.json", folder)
    onnx.save(model, folder / "model.onnx")
    # This raises if the oracle cannot run the file.
    Mutator(folder)
