import math

import numpy as np
import onnx
import pytest
import transformers
from model_folders import (
    assert_genai_generates_as,
    builders_folder,
    contents,
    copy_of,
    edit_graph,
    edit_json,
    edit_table,
    read_json,
)
from small_models import TEXT
from support import codes_of, write_json

from rope_export import RequestError, check, fix

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return builders_folder(tmp_path_factory.mktemp("built"))


@pytest.fixture
def folder(built, tmp_path):
    return copy_of(built[0], tmp_path)


@pytest.mark.parametrize("scaling", [YARN, {"rope_type": "linear", "factor": 2.0}], ids=["yarn", "linear"])
def test_an_extended_folder_generates_in_genai_past_its_old_context(built, folder, tmp_path, scaling):
    config = write_json(tmp_path / "new" / "config.json", TEXT | {"rope_scaling": scaling})
    before = contents(folder)
    report = fix(folder, tmp_path / "long", against=config)
    report.raise_for_failure()
    assert contents(folder) == before
    assert any("was 512 positions, and is 1,024" in line for line in report.changed)
    assert any(
        f"no scaling, and has theta 10,000 and {scaling['rope_type']}" in line for line in report.changed
    )
    assert read_json(tmp_path / "long" / "genai_config.json")["search"]["max_length"] == 1024
    assert read_json(tmp_path / "long" / "tokenizer_config.json")["model_max_length"] == 1024

    extended = transformers.LlamaForCausalLM(
        transformers.AutoConfig.from_pretrained(tmp_path / "long")
    ).eval()
    extended.load_state_dict(built[1].state_dict())
    assert extended.config.rope_parameters["factor"] == 2
    assert_genai_generates_as(tmp_path / "long", extended, prompt_tokens=900)

    # Its own config and its context_length now agree with it, so a second run changes nothing.
    assert not fix(tmp_path / "long", tmp_path / "again", against=config).changed


@pytest.mark.slow
def test_a_stretched_context_stretches_again(folder, tmp_path):
    write_json(folder / "generation_config.json", {"max_length": 512})
    for factor in (2, 4):
        scaling = {"rope_scaling": {"rope_type": "linear", "factor": float(factor)}}
        config = write_json(tmp_path / f"{factor}.json", TEXT | scaling)
        fix(folder, tmp_path / f"by-{factor}", against=config).raise_for_failure()
        folder = tmp_path / f"by-{factor}"
        assert read_json(folder / "genai_config.json")["model"]["context_length"] == 512 * factor
        assert read_json(folder / "generation_config.json") == {"max_length": 512 * factor}


def test_another_models_config_does_not_enter_the_folder(folder, tmp_path):
    config = write_json(tmp_path / "other.json", TEXT | {"vocab_size": 200})
    with pytest.raises(RequestError, match=r"101 logits.*vocab_size of 200"):
        fix(folder, tmp_path / "out", against=config)


def joined_tables(function, long_factor):
    """Longrope's 40 short rows and then its 512 long ones, in float64."""
    frequencies = 1e4 ** -(np.arange(8) / 8)
    angles = np.concatenate(
        [np.outer(np.arange(40), frequencies), np.outer(np.arange(512), frequencies / long_factor)]
    )
    return (math.sqrt(1 + math.log(512 / 40) / math.log(40)) * function(angles)).astype(np.float32)


@pytest.mark.parametrize(
    ("provider", "option"),
    [("webgpu", "multiRotaryCacheConcatOffset"), ("NvTensorRtRtx", "multi_rotary_cache_concat_offset")],
)
@pytest.mark.sampled(every=2)
def test_joined_tables_are_read_as_their_provider_does_and_stay_joined(tmp_path, provider, option):
    folder, _ = builders_folder(tmp_path, "longrope")

    def join(long_factor, start, provider=provider):
        edit_table(folder / "model.onnx", "cos", lambda _: joined_tables(np.cos, long_factor))
        edit_table(folder / "model.onnx", "sin", lambda _: joined_tables(np.sin, long_factor))
        options = {"provider_options": [{provider: {option: str(start)}}]}
        edit_json(
            folder / "genai_config.json",
            lambda document: document["model"]["decoder"].update(session_options=options),
        )

    join(long_factor=4, start=40, provider="cuda")
    assert not check(folder, rope_only=True).passed
    join(long_factor=4, start=40)
    assert check(folder).passed
    with pytest.raises(RequestError, match="whole folder"):
        fix(folder / "model.onnx", tmp_path / "lone.onnx")

    for long_factor, start in ((4, 32), (3, 40)):
        join(long_factor, start)
        assert not check(folder, rope_only=True).passed
        fix(folder, tmp_path / "mended").raise_for_failure()
        [options] = read_json(tmp_path / "mended/genai_config.json")["model"]["decoder"]["session_options"][
            "provider_options"
        ]
        assert options == {provider: {option: "40"}}
        graph = onnx.load(tmp_path / "mended/model.onnx").graph
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "GroupQueryAttention":
                np.testing.assert_allclose(stored[node.input[8]], joined_tables(np.sin, 4), atol=1e-6)


def test_one_file_that_cannot_be_repaired_leaves_no_folder(folder, tmp_path):
    onnx.save(onnx.load(folder / "model.onnx"), folder / "second.onnx")
    edit_graph(folder / "second.onnx", lambda graph: graph.output.pop())
    report = fix(folder, tmp_path / "out")
    assert "interface" in codes_of(report) and not report.written
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_other_files_are_copied_and_the_data_keeps_the_name_that_transformers_js_asks_for(folder, tmp_path):
    (folder / "genai_config.json").unlink()
    (folder / "onnx").mkdir()
    model = onnx.load(folder / "model.onnx")
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    (folder / "model.onnx").rename(folder / "model.ort")
    (folder / "README.md").write_text("mine")
    js_settings = {"transformers.js_config": {"use_external_data_format": True}}
    edit_json(folder / "config.json", lambda document: document.update(js_settings))

    config = write_json(tmp_path / "yarn.json", TEXT | {"rope_scaling": YARN})
    fix(folder, tmp_path / "out", against=config).raise_for_failure()
    names = {path.as_posix() for path in contents(tmp_path / "out") if not path.name.startswith(".")}
    assert names == {
        "README.md",
        "config.json",
        "tokenizer_config.json",
        "onnx/model.onnx",
        "onnx/model.onnx_data",
    }
    written = read_json(tmp_path / "out/config.json")
    assert written["rope_scaling"] == YARN
    assert written["transformers.js_config"]["use_external_data_format"] == {"model.onnx": 1}


@pytest.mark.quick
@pytest.mark.parametrize("output", [".", "inside", ".."])
def test_the_input_is_never_the_output(folder, output):
    before = contents(folder.parent)
    with pytest.raises(RequestError, match="input"):
        fix(folder, folder / output, force=True)
    assert contents(folder.parent) == before
