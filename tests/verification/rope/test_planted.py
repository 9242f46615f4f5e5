"""Random faults in random RoPEs and spellings: each gets its code, and no right twin fails."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from net_reference import Net, in_float64, spec_file
from nets import FUSED, PLAIN, POSITIONS, TABLES, feeds_for, net_file
from support import codes_of, finding_of, run

from rope_export import check

pytestmark = pytest.mark.quick


@st.composite
def nets(draw):
    spelling = draw(st.sampled_from(PLAIN + FUSED))
    head_dim = draw(st.sampled_from([16, 32, 48]))
    is_grouped = spelling == "grouped query"
    context = draw(st.integers(300, 5000))
    threshold = draw(st.none() | st.integers(20, context - 40))
    looks_up = spelling in ("onnx ids", "microsoft", "microsoft 3-D") or is_grouped
    return Net(
        head_dim,
        draw(st.sampled_from([8, head_dim // 2] if is_grouped else [4, 6, head_dim // 2])),
        adjacent=draw(st.booleans()),
        theta=draw(st.sampled_from([500.0, 1e4, 5e5, 1e7])),
        factor=draw(st.sampled_from([1.0, 1.0, 2.0, 8.0])),
        threshold=threshold,
        amplitude=draw(st.sampled_from([1.0, 1.19])) if threshold else 1.0,
        context=context,
        layers=draw(st.integers(2, 4)),
        spelling=spelling,
        tables=draw(st.sampled_from(TABLES[1:] if looks_up else TABLES)),
        positions="past" if is_grouped else draw(st.sampled_from(POSITIONS)),
        chooser=draw(st.sampled_from(["Where", "If"])),
    )


def faults(net, size, position):
    """Those that suit the net: the code, the changed settings, and words that the message must hold."""
    yield "rope-frequencies", {"theta": net.theta * (1 + size)}, "the model"
    yield "rope-frequencies", {"factor": net.factor * (1 + size)}, "the model"
    yield "rope-frequencies", {"rounded": True}, "the model"
    yield "rope-pairing", {"adjacent": not net.adjacent}, "adjacent"
    yield "rope-pairing", {"direction": -1}, "the other way"
    yield "rope-amplitude", {"amplitude": net.amplitude * (1 + size / 4)}, "scaled by"
    yield "rope-positions", {"offset": False}, "after a past"
    yield "rope-layers", {"rotates": ""}, "neither q nor k"
    if net.threshold:
        yield "rope-threshold", {"threshold": None}, "never change"
        yield "rope-threshold", {"threshold": net.threshold + 1}, f"past {net.threshold + 1:,} tokens"
        yield "rope-threshold", {"threshold": net.threshold - 1}, f"past {net.threshold - 1:,} tokens"
    else:
        yield "rope-threshold", {"threshold": position}, f"past {position:,} tokens"
    if net.tables != "computed":
        yield "rope-range", {"rows": position}, f"end at position {position - 1:,}"
    if net.pairs > 8:
        yield "rope-pairing", {"pairs": 8}, "rotates 16 of"
    if net.spelling != "grouped query":
        yield "rope-positions", {"wrap": position}, f"wrap around at {position:,}"
        yield "rope-positions", {"clamp": position}, f"stop at {position:,}"
        yield "rope-positions", {"shift": 1}, "from 1"
        yield "rope-layers", {"rotates": "q"}, "only q"
        yield "rope-layers", {"rotates": "qkv"}, "v too"
    yield "fp16-angles", {"narrow": True}, "fp16"


def verdict(net, folder, layer=None, **fault):
    file = net_file(net, folder / "m.onnx", layer, **fault)
    spec = spec_file(net, folder / "spec.toml")
    return check(file, against=spec, rope_only=True, target="onnxruntime")


@pytest.mark.slow
@settings(max_examples=60)
@given(nets(), st.data())
def test_a_fault_gets_its_code_and_its_twin_passes(tmp_path_factory, net, data):
    folder = tmp_path_factory.mktemp("net")
    right = verdict(net, folder)
    right.raise_for_failure()
    assert right.coverage[-1].max_position == net.context - 1
    size = data.draw(st.floats(0.03, 3))
    position = data.draw(st.integers(20, net.context - 2))
    code, fault, words = data.draw(st.sampled_from(list(faults(net, size, position))))
    layer = data.draw(st.integers(0, net.layers - 1))
    wrong = verdict(net, folder, layer, **fault)
    assert codes_of(wrong) == {code}, [found.message for found in wrong.findings]
    messages = [found.message for found in wrong.findings if found.severity == "error"]
    assert any(each.startswith(f"layer {layer}: ") and words in each for each in messages), messages


@pytest.mark.parametrize("threshold", [None, 20, 50])
def test_fp16_angles_in_fp16_tables_are_not_taken_for_another_theta(threshold, tmp_path):
    stored = {"spelling": "grouped query", "tables": "stored in fp16", "positions": "past"}
    net = Net(32, 16, theta=1e6, threshold=threshold, context=300, **stored)
    assert codes_of(verdict(net, tmp_path, 0, narrow=True)) == {"fp16-angles"}


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize("spelling", PLAIN + FUSED)
def test_each_spelling_is_the_rope_that_it_is_read_as(spelling, adjacent, tmp_path):
    net = Net(32, 8, adjacent, spelling=spelling, tables="stored", positions="past")
    ids = np.arange(40) % 11
    hidden = run(net_file(net, tmp_path / "m.onnx"), **feeds_for(net, ids))[0][0]
    np.testing.assert_allclose(hidden, in_float64(net, ids), atol=2e-2 if spelling in PLAIN[8:10] else 1e-4)
    ropes = verdict(net, tmp_path).ropes
    assert {
        (each.pairing, each.head_dim, each.rotated_channels, each.theta, each.max_position) for each in ropes
    } == {("adjacent" if adjacent else "half", 32, 16, 1e4, None)}
    assert {layer for each in ropes for layer in each.layers} == {0, 1}


def test_a_shift_of_all_positions_changes_nothing(tmp_path):
    net = Net()
    ids = np.arange(9)
    report = verdict(net, tmp_path, shift=2)
    np.testing.assert_allclose(
        run(tmp_path / "m.onnx", **feeds_for(net, ids))[0][0], in_float64(net, ids), atol=1e-4
    )
    assert report.passed
    assert any("from 2" in note for note in report.notes)


def test_faults_in_one_layer_are_all_told(tmp_path):
    net = Net(tables="stored", threshold=100, amplitude=1.2)
    report = verdict(net, tmp_path, adjacent=True, amplitude=1.0, theta=500.0, rows=300)
    assert codes_of(report) == {"rope-pairing", "rope-amplitude", "rope-frequencies", "rope-range"}
    message = finding_of(
        verdict(replace(Net(), factor=4.0), tmp_path, factor=1.0), "rope-frequencies"
    ).message
    assert message == (
        "layers 0 and 1: the file has no scaling, and the model has linear, factor 4; "
        "they first differ at position 1."
    )
