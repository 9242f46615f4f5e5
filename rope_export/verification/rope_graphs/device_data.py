"""Writes inputs and expected outputs in ONNX's `test_data_set_N` layout, for a run on the device itself."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from rope_export.core.errors import RequestError
from rope_export.core.scenarios import Scenario
from rope_export.graphs.plan import Plan
from rope_export.onnx_files.metadata import WRITTEN_BY
from rope_export.system.files import scratch_beside
from rope_export.system.protection import FORCE_IT
from rope_export.verification.rope_graphs.expected import expected_at_step
from rope_export.verification.scenarios.rope_graphs import feeder_of, sweep

# Every tensor carries this, so that an earlier export's data can be told from a user's own.
MARK = onnx.StringStringEntryProto(key=WRITTEN_BY, value="export")


def require_test_data_folder(folder: Path, graph: Path, force: bool) -> None:
    """Check that test data may be written to the folder.

    Args:
        folder: Where the data will go.
        graph: Where the graph will go.
        force: Whether data that rope-export did not write may be replaced.

    Raises:
        RequestError: The folder is a file, or holds such data.
    """
    with scratch_beside(folder):
        if folder.resolve() == graph.resolve() or (folder.exists() and not folder.is_dir()):
            raise RequestError(f"--test-data {folder} is a file.", "Name a folder.")
        if not force and not all(map(_was_written_by_export, _data_sets(folder))):
            raise RequestError(f"{folder} already holds test data that rope-export did not write.", FORCE_IT)


def _data_sets(folder: Path) -> list[Path]:
    return list(folder.glob("test_data_set_*"))


def _was_written_by_export(data_set: Path) -> bool:
    return data_set.is_dir() and all(map(_has_mark, data_set.iterdir()))


def _has_mark(file: Path) -> bool:
    try:
        return file.is_file() and onnx.load_tensor(file, "protobuf").metadata_props[:] == [MARK]
    except DecodeError:
        return False


def write_test_data(folder: Path, plan: Plan) -> None:
    """Write one data set for each valid case of the sweep, in the place of any older ones."""
    with scratch_beside(folder) as scratch:
        valid_scenarios = (scenario for scenario in sweep(plan) if not scenario.invalid)
        for number, scenario in enumerate(valid_scenarios):
            _write_data_set(scratch / f"test_data_set_{number}", plan, scenario)

        folder.mkdir(exist_ok=True)
        new_sets = list(scratch.iterdir())
        # The older sets go with the scratch folder, so that none is left beside a shorter sweep.
        for older in _data_sets(folder):
            older.rename(scratch / f"older_{older.name}")
        for data_set in new_sets:
            data_set.rename(folder / data_set.name)


def _write_data_set(data_set: Path, plan: Plan, scenario: Scenario) -> None:
    """Write the inputs and outputs of one scenario. The outputs come from float64, not from the graph."""
    step = scenario.steps[-1]
    feeds = feeder_of(plan).feeds(step)
    exact = expected_at_step(plan, feeds, step)
    outputs = {name: values.astype(plan.dtype.numpy) for name, values in exact.items()}
    if plan.packing:
        feeds = plan.packing.packed(feeds)
        outputs = plan.packing.packed(outputs)

    data_set.mkdir()
    for role, arrays in (("input", feeds), ("output", outputs)):
        for index, (name, array) in enumerate(arrays.items()):
            tensor = numpy_helper.from_array(array, name)
            tensor.doc_string = scenario.label
            tensor.metadata_props.append(MARK)
            (data_set / f"{role}_{index}.pb").write_bytes(tensor.SerializeToString())
