import shutil
import tarfile

import numpy as np
import onnx
import pytest
from model_folders import builders_folder, copy_of, edit_graph, edit_initializer, edit_json, edit_table
from support import ROOT, cli, codes_of, finding_of, parse_graph

from rope_export import RequestError, check
from rope_export.folders.model_folder import ModelFolder

SAMPLES = ROOT.parent / "shared" / "corpus" / "folders.tar.xz"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5000\n"
EMBEDDINGS = """
g (int64[b, t] input_ids) => (float[b, t, 2] inputs_embeds) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
    inputs_embeds = Gather(w, input_ids)
}"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return builders_folder(tmp_path_factory.mktemp("built"))[0]


@pytest.fixture
def folder(built, tmp_path):
    return copy_of(built, tmp_path)


def set_context(folder, length):
    def edit(document):
        document["model"]["context_length"] = document["search"]["max_length"] = length

    edit_json(folder / "genai_config.json", edit)


def test_every_file_is_judged_against_the_config_above_it(folder):
    (folder / "onnx").mkdir()
    other = shutil.copy(folder / "model.onnx", folder / "onnx" / "model_wrong.ONNX")
    onnx.save(parse_graph(EMBEDDINGS), folder / "onnx" / "embed_tokens.onnx")
    (folder / "._model.onnx").write_bytes(b"macOS leaves these")
    report = check(folder)
    assert report.passed and {"rope", "attention"} <= set(report.checked)
    assert [(file.part, file.has_rope) for file in report.files] == [
        ("decoder", True),
        ("embeddings", False),
        ("decoder", True),
    ]

    edit_table(other, "sin", np.negative)
    report = check(folder)
    assert [file.passed for file in report.files] == [True, True, False]
    assert all("model_wrong" in found.subject for found in report.findings if found.severity == "error")


def test_a_folder_with_no_rope_or_no_config_does_not_pass(folder):
    config = (folder / "config.json").rename(folder.parent / "elsewhere.json")
    assert "no config.json" in finding_of(check(folder), "not-checked").message
    assert check(folder, config).passed

    (folder / "genai_config.json").unlink()
    onnx.save(parse_graph(EMBEDDINGS), folder / "model.onnx")
    report = check(folder, config)
    assert report.files[0].passed and not report.passed


def test_a_decoder_that_lost_its_rotation_is_no_part_without_rope(folder):
    def stop_rotating(graph):
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.name == "do_rotary":
                    attribute.i = 0

    edit_graph(folder / "model.onnx", stop_rotating)
    assert "rope-layers" in codes_of(check(folder, rope_only=True))


def test_the_tables_must_have_the_rows_of_context_length(folder):
    set_context(folder, 600)
    messages = [found.message for found in check(folder).findings if found.code == "rope-range"]
    assert any("context_length 600" in message for message in messages)


def test_a_short_context_length_counts_only_if_the_tables_end_there(folder):
    set_context(folder, 128)
    edit_table(folder / "model.onnx", "sin", lambda rows: np.concatenate([rows[:300], -rows[300:]]))
    assert not check(folder, rope_only=True).passed

    for function in ("cos", "sin"):
        edit_table(folder / "model.onnx", function, lambda rows: rows[:128])
    report = check(folder, rope_only=True)
    assert report.passed and finding_of(report, "rope-range").severity == "warning"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            lambda document: document["model"]["decoder"].update(filename="../model.onnx"),
            "outside its folder",
        ),
        (lambda document: document["model"].update(context_length="many"), "not a whole number"),
        (lambda document: document["search"].update(max_length=513), "past its context_length"),
        (lambda document: document["model"].update(context_length="512"), "not a whole number"),
        (lambda document: document["model"]["decoder"].pop("filename"), "no `filename`"),
        (lambda document: document.pop("model"), "no table"),
    ],
)
def test_a_genai_config_that_genai_refuses_is_named(folder, edit, cause):
    edit_json(folder / "genai_config.json", edit)
    with pytest.raises(RequestError, match=f"genai_config.json.*{cause}"):
        check(folder)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("outputs", {"present_key_names": "present.%d.value", "present_value_names": "present.%d.key"}),
        ("inputs", {"input_ids": "attention_mask"}),
        ("head_size", 32),
        ("num_hidden_layers", 1),
    ],
)
def test_a_genai_config_must_describe_its_decoder(folder, setting, value):
    edit_json(
        folder / "genai_config.json", lambda document: document["model"]["decoder"].update({setting: value})
    )
    with pytest.raises(RequestError, match=r"genai_config.json: Its \w+ gives .* and the graph has"):
        check(folder, rope_only=True)


def test_a_decoder_in_a_subfolder_is_held_to_the_genai_config_too(folder):
    (folder / "text").mkdir()
    (folder / "model.onnx").rename(folder / "text/model.onnx")
    moved = {"filename": "text/model.onnx"}
    edit_json(folder / "genai_config.json", lambda document: document["model"]["decoder"].update(moved))
    set_context(folder, 600)
    assert "rope-range" in codes_of(check(folder, rope_only=True))


@pytest.mark.quick
def test_a_link_to_a_folder_hides_none_and_a_cycle_ends(folder):
    (folder / "real").mkdir()
    (folder / "real/other.onnx").touch()
    (folder / "link").symlink_to("real")
    (folder / "real/back").symlink_to("..")
    names = [path.relative_to(folder).as_posix() for path in ModelFolder.open(str(folder)).onnx_files]
    assert names == ["link/other.onnx", "model.onnx", "real/other.onnx"]


@pytest.mark.parametrize("name", ["input_values", "pixel_values"])
def test_a_tower_that_lost_its_attention_is_no_part_without_rope(folder, name):
    graph = f"g (float[b, t, 4] {name}) => (float[b, t, 4] states) {{ states = Relu({name}) }}"
    onnx.save(parse_graph(graph), folder / "tower.onnx")
    report = check(folder, rope_only=True)
    assert [file.passed for file in report.files] == [True, False]


def test_a_file_that_genai_names_must_be_there(folder):
    (folder / "model.onnx").rename(folder / "renamed.onnx")
    report = check(folder, rope_only=True)
    assert not report.passed and "no such file" in report.files[0].refused


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx", LFS_POINTER, "Git LFS pointer"),
        ("model.onnx", b"\x14\x00\x00\x00ORTM" + bytes(40), r"\.ort format"),
        ("weights", LFS_POINTER, "'weights' is a Git LFS pointer"),
        ("weights", bytes(2000), "'weights' is truncated after 2,000 bytes"),
        ("config.json", LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_a_file_that_is_not_what_it_seems_is_named(folder, name, content, cause):
    onnx.save(
        onnx.load(folder / "model.onnx"),
        folder / "model.onnx",
        save_as_external_data=True,
        location="weights",
    )
    (folder / name).write_bytes(content)
    with pytest.raises(RequestError, match=cause):
        check(folder)


def test_a_lone_file_is_told_of_the_config_beside_it(folder):
    report = check(folder / "model.onnx", target="onnxruntime")
    assert "rope" not in report.checked
    assert any(f"--against {folder / 'config.json'}" in note for note in report.notes)


@pytest.mark.slow
def test_one_table_shows_every_file(folder):
    shutil.copy(folder / "model.onnx", folder / "second.onnx")
    result = cli("check", "copy/", "--rope-only", cwd=folder.parent)
    rows = [line.split()[:4] for line in result.stdout.splitlines() if line.startswith("copy/")]
    assert rows == [[f"copy/{name}.onnx", "decoder", "fp32", "passed"] for name in ("model", "second")]


def negate_sines(graph):
    """Turn every rotation the other way."""
    for tensor in graph.initializer:
        if tensor.name.startswith("sin_cache"):
            edit_initializer(graph, tensor.name, np.negative)
    for index, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH and attribute.name == "then_branch":
                negate_sines(attribute.g)
        if node.op_type == "Sin":
            graph.node.insert(
                index + 1, onnx.helper.make_node("Neg", [f"{node.output[0]}.before"], node.output)
            )
            node.output[0] += ".before"


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample folders are absent")
@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "checkpoint", "faulty"),
    [
        ("optimum-moonshine", "moonshine", "onnx/decoder_model_merged.onnx"),
        ("optimum-moonshine", "moonshine", "onnx/encoder_model.onnx"),
        ("genai-llama-int4", "llama", "model.onnx"),
        ("genai-longrope-webgpu", "phi3-longrope", "model.onnx"),
        ("qwen2_5_vl", "qwen2_5_vl", "onnx/decoder.onnx"),
    ],
)
def test_other_exporters_folders_pass_until_a_fault_is_planted(tmp_path, name, checkpoint, faulty):
    with tarfile.open(SAMPLES) as archive:
        archive.extractall(tmp_path, filter="data")
    against = tmp_path / "models" / checkpoint
    report = check(tmp_path / name, against)
    assert report.passed and {"runs", "rope", "attention"} <= set(report.checked)
    assert "outputs" in report.checked or "int4" in name

    edit_graph(tmp_path / name / faulty, negate_sines)
    report = check(tmp_path / name, against, rope_only=True)
    assert [file.path for file in report.files if not file.passed] == [str(tmp_path / name / faulty)]
    assert any(code.startswith("rope-") for code in codes_of(report))
