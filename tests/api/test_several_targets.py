"""A file that is checked for several targets at once gets the report that each gives alone."""

import json
import logging
from collections import Counter

import pytest
from net_reference import Net, spec_file
from nets import net_file
from small_models import model_of, text_export

from rope_export import check
from rope_export.reports.as_json import to_json

# These differ in their rules, in the emulation of fp16, and in what they make of large angles.
TARGETS = ["portable", "rknn", "onnxruntime", "coreml"]
DETAILS = ("findings", "cases", "coverage", "signatures", "files", "ropes", "notes")


def details_of(report, file):
    """Return the details without the labels that only a report on several targets has."""
    text = to_json(report)
    for target in TARGETS:
        label = json.dumps(f"{file} for {target}").strip('"')
        text = text.replace(f'"{label}: ', '"').replace(f'"{label}"', '"LABEL"').replace(label, "LABEL")
    text = text.replace(json.dumps(str(file)).strip('"'), "LABEL")
    document = json.loads(text)
    for rope in document["ropes"]:
        del rope["subject"]
    return {name: document[name] for name in DETAILS}


def assert_same_as_alone(file, **options):
    together = check(file, target=TARGETS, **options)
    expected = {name: [] for name in DETAILS}
    for target in TARGETS:
        for name, values in details_of(check(file, target=target, **options), file).items():
            expected[name] += values
    assert details_of(together, file) == expected
    for case in together.cases:
        assert case.subject.label == f"{file} for {case.subject.target}"
    assert {coverage.subject for coverage in together.coverage} == {
        f"{file} for {target}, fp32" for target in TARGETS
    }


@pytest.mark.quick
@pytest.mark.parametrize("rope_only", [False, True])
@pytest.mark.parametrize("fault", [{}, {"theta": 5e3}, {"spelling": "grouped query", "rows": 32}])
def test_against_a_spec(fault, rope_only, tmp_path):
    net = Net(layers=1, context=64)
    file = net_file(net, tmp_path / "m.onnx", **fault)
    assert_same_as_alone(file, against=spec_file(net, tmp_path / "rope.toml"), rope_only=rope_only)


def test_against_a_model_with_weights(tmp_path):
    model = model_of("llama", tmp_path)
    assert_same_as_alone(text_export(model, tmp_path / "m.onnx", dynamo=False), against=model)


@pytest.mark.quick
def test_no_stage_is_repeated(tmp_path, caplog):
    file = net_file(Net(layers=1), tmp_path / "m.onnx")
    with caplog.at_level(logging.INFO, "rope_export.stages"):
        check(file, target=TARGETS, against=spec_file(Net(), tmp_path / "rope.toml"))
    assert "Comparing the RoPE" in caplog.messages
    assert set(Counter(caplog.messages).values()) == {1}


@pytest.mark.quick
def test_a_missing_file_is_refused_for_each_target(tmp_path):
    file = net_file(Net(layers=1), tmp_path / "m.onnx")
    report = check([tmp_path / "absent.onnx", file], target=["portable", "onnxruntime"])
    assert [(each.target, bool(each.refused)) for each in report.files] == [
        ("portable", True),
        ("onnxruntime", True),
        ("portable", False),
        ("onnxruntime", False),
    ]
