"""Inputs and expected outputs in ONNX's `test_data_set_N` layout, for a run on the device itself."""

from pathlib import Path

from onnx import numpy_helper

from rope_export.core.errors import RequestError
from rope_export.core.files import scratch_beside
from rope_export.core.float64 import angles_of
from rope_export.graphs.plan import Plan
from rope_export.verification.expected import coordinates, expected_outputs
from rope_export.verification.rope_scenarios import feeder_of, sweep


def require_test_data_folder(folder: Path, graph: Path) -> None:
    with scratch_beside(folder):
        if folder.resolve() == graph.resolve() or (folder.exists() and not folder.is_dir()):
            raise RequestError(f"--test-data {folder} is a file.", "Name a folder.")
        if any(folder.glob("test_data_set_*")):
            raise RequestError(f"{folder} already holds test data.", "Remove it, or name another folder.")


def write_test_data(folder: Path, plan: Plan) -> None:
    """One set for each case of the sweep. The outputs come from float64, not from the graph."""
    with scratch_beside(folder) as scratch:
        for number, scenario in enumerate(each for each in sweep(plan) if not each.invalid):
            step = scenario.steps[-1]
            feeds = feeder_of(plan).feeds(step)
            angles = angles_of(plan.rope, coordinates(plan.rope, step), step.length)
            exact = expected_outputs(plan, feeds, angles, slice(None))
            outputs = {name: values.astype(plan.dtype.numpy) for name, values in exact.items()}
            if plan.packing:
                feeds, outputs = plan.packing.packed(feeds), plan.packing.packed(outputs)
            data_set = scratch / f"test_data_set_{number}"
            data_set.mkdir()
            for role, arrays in (("input", feeds), ("output", outputs)):
                for index, (name, array) in enumerate(arrays.items()):
                    tensor = numpy_helper.from_array(array, name)
                    tensor.doc_string = scenario.label
                    (data_set / f"{role}_{index}.pb").write_bytes(tensor.SerializeToString())
        folder.mkdir(exist_ok=True)
        for data_set in list(scratch.iterdir()):
            data_set.rename(folder / data_set.name)
