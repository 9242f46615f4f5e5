"""--inputs FILE.npz."""

import numpy as np
import pytest
import spelled
import torch
from support import codes_of, run

import rope_export
from rope_export import RequestError

pytestmark = pytest.mark.quick

IDS = np.array([[8, 8, 8, 8, 8, 1]])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    file = tmp_path_factory.mktemp("examples") / "m.onnx"
    rope_export.backbone(spelled.encoder(spelled.float64), file).raise_for_failure()
    return file


def saved(folder, *unnamed, **arrays):
    np.savez(folder / "in.npz", *unnamed, **arrays)
    return folder / "in.npz"


def test_a_model_whose_inputs_are_not_known_is_fixed_at_them(tmp_path):
    model, _ = spelled.encoder(spelled.float64)
    with pytest.raises(RequestError, match=r"--inputs FILE\.npz"):
        rope_export.backbone(model)
    rope_export.backbone(
        model, tmp_path / "m.onnx", inputs=saved(tmp_path, input_ids=IDS)
    ).raise_for_failure()
    [actual] = run(tmp_path / "m.onnx", input_ids=IDS // 2)
    np.testing.assert_allclose(actual, model(torch.tensor(IDS // 2)).detach(), atol=1e-5)


def test_one_example_does_not_vouch_for_a_dynamic_file(exported, tmp_path):
    model, _ = spelled.encoder(spelled.float64)
    report = rope_export.check(exported, against=model, inputs=saved(tmp_path, input_ids=IDS))
    assert codes_of(report) == {"untested-range"}


def test_a_fault_that_only_the_users_values_show(exported, tmp_path):
    model, inputs = spelled.encoder(spelled.float64)
    forward = model.forward
    model.forward = lambda input_ids: forward(input_ids) + (input_ids.tolist() == IDS.tolist())
    rope_export.check(exported, against=(model, inputs)).raise_for_failure()
    report = rope_export.check(exported, against=(model, inputs), inputs=saved(tmp_path, input_ids=IDS))
    assert codes_of(report) == {"mismatch"}


@pytest.mark.parametrize(
    ("unnamed", "arrays", "message"),
    [
        ([IDS], {}, "no named arrays"),
        ([], {"ids": IDS}, "Use input_ids"),
        ([], {"input_ids": IDS[0]}, r"the file takes \[any, any\]"),
        ([], {"input_ids": IDS / 2}, "is float32"),
        ([], {"input_ids": np.array([[np.nan]])}, "NaN"),
        ([], {"input_ids": np.array([{}])}, "cannot be read"),
    ],
)
def test_refusals(unnamed, arrays, message, exported, tmp_path):
    with pytest.raises(RequestError, match=message):
        rope_export.check(exported, inputs=saved(tmp_path, *unnamed, **arrays))
