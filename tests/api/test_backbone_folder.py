import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from model_folders import (
    SIZES,
    assert_genai_generates_as,
    copy_of,
    edit_graph,
    edit_initializer,
    read_json,
    saved,
)
from support import codes_of, finding_of, write_json
from transformers.exporters.utils import precompute_export_inputs

from rope_export import RequestError, UnsupportedError, backbone, check, fix

CAUSAL = transformers.AutoModelForCausalLM
WITH_IMAGES = transformers.AutoModelForImageTextToText
MARKERS = {
    "image_token_id": 97,
    "video_token_id": 98,
    "vision_start_token_id": 99,
    "vision_end_token_id": 100,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
DELTA_RULE = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5},
}
MOONSHINE = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 101, "encoder_num_hidden_layers": 1}
MOONSHINE |= {
    "decoder_num_hidden_layers": 2,
    "encoder_num_attention_heads": 2,
    "decoder_num_attention_heads": 2,
}


def session(path):
    return onnxruntime.InferenceSession(path)


def empty_cache(decoder, batch=1):
    """The first step's pasts, made as transformers.js makes them."""
    pasts = [each for each in decoder.get_inputs() if each.name.startswith("past")]
    sizes = {"batch_size": batch}
    shapes = {
        each.name: [sizes.get(dim, 0) if isinstance(dim, str) else dim for dim in each.shape]
        for each in pasts
    }
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]}), ("qwen3_5_text", DELTA_RULE)],
)
def test_a_folder_for_genai_generates_there(tmp_path, model_type, settings):
    model = saved(tmp_path / "model", CAUSAL, model_type, **SIZES | settings | {"tie_word_embeddings": False})
    write_json(tmp_path / "model" / "tokenizer_config.json", {"model_max_length": 512})
    backbone(tmp_path / "model", f"{tmp_path}/out/", target="genai").raise_for_failure()
    assert read_json(tmp_path / "out" / "tokenizer_config.json") == {"model_max_length": 512}
    assert_genai_generates_as(tmp_path / "out", model, prompt_tokens=70)
    assert check(tmp_path / "out").passed


def test_quantized_weights_leave_the_rope_alone(tmp_path):
    model = saved(tmp_path / "model", CAUSAL, "llama", **SIZES, tie_word_embeddings=True)
    handlers = list(logging.getLogger().handlers)
    report = backbone(tmp_path / "model", f"{tmp_path}/out/", quantize="int8", min_snr=25)
    assert report.passed and "outputs" in report.checked
    assert logging.getLogger().handlers == handlers
    assert read_json(tmp_path / "out/config.json")["transformers.js_config"]["dtype"] == "int8"

    file = tmp_path / "out/onnx/model_int8.onnx"
    operators = [node.op_type for node in onnx.load(file).graph.node]
    assert operators.count("MatMulNBits") == 2 * 7 + 1 and "MatMul" not in operators
    ids = np.arange(3, 43).reshape(2, 20)
    decoder = session(file)
    step = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.tile(np.arange(20), (2, 1)),
    }
    logits = decoder.run(["logits"], step | empty_cache(decoder, batch=2))[0]
    expected = model(torch.tensor(ids)).logits.detach().numpy()
    assert np.linalg.norm(logits - expected) < 0.05 * np.linalg.norm(expected)
    assert "low-snr" in codes_of(check(tmp_path / "out", tmp_path / "model", min_snr=80))


@pytest.mark.slow
def test_an_int4_folder_is_made_ready_for_genai(tmp_path):
    saved(tmp_path / "model", CAUSAL, "llama", **SIZES)
    backbone(tmp_path / "model", f"{tmp_path}/out/", quantize="int4").raise_for_failure()
    fix(tmp_path / "out", tmp_path / "genai", target="genai").raise_for_failure()
    with pytest.raises(RequestError, match="padded on the left"):
        fix(tmp_path / "genai", tmp_path / "fixed", length=1, past=31)


@pytest.mark.slow
def test_a_tower_with_no_rope_is_compared_with_the_models_weights(tmp_path):
    tower = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 48, "image_size": 8}
    tower |= {"patch_size": 4, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = SIZES | {"model_type": "llama", "num_hidden_layers": 1}
    settings = {"text_config": text, "vision_config": tower, "image_token_index": 97, "image_seq_length": 4}
    saved(tmp_path / "model", WITH_IMAGES, "llava", **settings)
    backbone(tmp_path / "model", f"{tmp_path}/out/").raise_for_failure()
    assert check(tmp_path / "out", tmp_path / "model").passed

    def negate_the_patches(graph):
        [convolution] = (node for node in graph.node if node.op_type == "Conv")
        edit_initializer(graph, convolution.input[1], np.negative)

    edit_graph(tmp_path / "out/onnx/vision_encoder.onnx", negate_the_patches)
    report = check(tmp_path / "out", tmp_path / "model")
    assert [file.part for file in report.files if not file.passed] == ["vision tower"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "int3"}, "Unknown --quantize"),
        ({"quantize": "int4", "target": "portable"}, "MatMulNBits"),
        ({"min_snr": 9}, "--quantize"),
    ],
)
def test_quantizing_that_cannot_be_done_is_refused_at_once(options, cause):
    with pytest.raises(RequestError, match=cause):
        backbone("no/model", **options)


@pytest.mark.slow
def test_a_head_is_kept_in_a_folder_and_its_loss_is_said_for_a_file(tmp_path):
    settings = SIZES | {"num_hidden_layers": 1, "cls_token_id": 1, "sep_token_id": 2, "num_labels": 3}
    model = saved(
        tmp_path / "model", transformers.AutoModelForSequenceClassification, "modernbert", **settings
    )
    notes = backbone(tmp_path / "model", tmp_path / "model.onnx").notes
    assert any("ModernBertForSequenceClassification" in note for note in notes)

    backbone(tmp_path / "model", f"{tmp_path}/out/").raise_for_failure()
    ids = np.arange(3, 43).reshape(2, 20)
    [logits] = session(tmp_path / "out/onnx/model.onnx").run(
        None, {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    )
    np.testing.assert_allclose(logits, model(torch.tensor(ids)).logits.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_speech_model_transcribes_as_transformers_does(tmp_path):
    model = saved(tmp_path / "model", transformers.AutoModelForSpeechSeq2Seq, "moonshine", **MOONSHINE)
    report = backbone(tmp_path / "model", f"{tmp_path}/out/")
    assert report.passed and report.checked == ["rules", "runs", "rope", "attention", "outputs"]

    sound = np.random.default_rng(0).standard_normal((1, 9000), np.float32)
    [states] = session(tmp_path / "out/onnx/encoder_model.onnx").run(None, {"input_values": sound})
    decoder = session(tmp_path / "out/onnx/decoder_model_merged.onnx")
    cache = empty_cache(decoder)
    ids = np.array([[1, 7, 30, 52]])
    expected = model(torch.tensor(sound), decoder_input_ids=torch.tensor(ids)).logits.detach()
    for index in range(ids.shape[1]):
        step = {"input_ids": ids[:, index : index + 1], "encoder_hidden_states": states}
        logits, *presents = decoder.run(None, step | cache)
        cache = dict(zip(cache, presents, strict=True))
        np.testing.assert_allclose(logits[:, 0], expected[:, index], atol=1e-3)

    # Each half is held to its own layers.
    config = read_json(tmp_path / "model/config.json") | {
        "decoder_num_hidden_layers": 3,
        "num_hidden_layers": 3,
    }
    report = check(tmp_path / "out", write_json(tmp_path / "deeper.json", config), rope_only=True)
    assert [(file.part, file.passed) for file in report.files] == [
        ("decoder", False),
        ("audio encoder", True),
    ]


@pytest.mark.slow
def test_the_three_files_of_a_vision_language_model_give_its_logits(tmp_path):
    tower = TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}
    model = saved(
        tmp_path / "model",
        WITH_IMAGES,
        "qwen2_5_vl",
        text_config=SIZES | MROPE,
        vision_config=tower,
        **MARKERS,
    )
    backbone(tmp_path / "model", f"{tmp_path}/out/", part="text", cache=True).raise_for_failure()
    files = tmp_path / "out/onnx"

    grid = torch.tensor([[1, 6, 10]])
    pixels = torch.randn(60, 24, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[5, 99, *[97] * 15, 100, 6, 7]])
    types = (ids == 97).long()
    expected = model(input_ids=ids, pixel_values=pixels, image_grid_thw=grid, mm_token_type_ids=types).logits
    layout = {"grid_thw": grid, "pixel_values": pixels}
    precompute_export_inputs(model.model.visual, layout)
    positions, _ = model.model.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grid)

    encoder = session(files / "vision_encoder.onnx")
    feeds = {each.name: layout[each.name].numpy() for each in encoder.get_inputs()}
    feeds = {name: x.astype(np.int64) if x.dtype.kind == "i" else x for name, x in feeds.items()}
    [embeddings] = session(files / "embed_tokens.onnx").run(None, {"input_ids": ids.numpy()})
    embeddings[ids.numpy() == 97] = encoder.run(["pooler_output"], feeds)[0]
    decoder = session(files / "decoder_model_merged.onnx")
    step = {
        "inputs_embeds": embeddings,
        "attention_mask": np.ones(ids.shape, np.int64),
        "position_ids": positions.numpy(),
    }
    np.testing.assert_allclose(
        decoder.run(["logits"], step | empty_cache(decoder))[0], expected.detach(), atol=1e-3
    )

    # The config alone shows a tower whose windows or images are wrong.
    assert check(tmp_path / "out").checked == ["rules", "runs", "rope", "attention"]
    for wrong, right in (("cu_window_seqlens", "cu_seqlens"), ("cu_seqlens", "cu_window_seqlens")):

        def read_other_ends(graph, wrong=wrong, right=right):
            for node in graph.node:
                node.input[:] = [right if name == wrong else name for name in node.input]

        copy = copy_of(tmp_path / "out", tmp_path / wrong)
        edit_graph(copy / "onnx/vision_encoder.onnx", read_other_ends)
        assert "attention-mask" in codes_of(check(copy, rope_only=True))

    # It also shows patches that do not follow their tables into the windows, or do not come back from them.
    for gather, text in ((0, "attention gets patch"), (-1, "pooler_output has merged patch")):

        def skip_reordering(graph, gather=gather):
            indexed, with_pixels = {"window_index"}, {"pixel_values"}
            gathers = []
            for node in graph.node:
                if node.op_type == "Shape":
                    continue
                if with_pixels.intersection(node.input):
                    with_pixels.update(node.output)
                    if node.op_type.startswith("Gather") and node.input[1] in indexed:
                        gathers.append(node)
                elif indexed.intersection(node.input):
                    indexed.update(node.output)
            gathers[gather].CopyFrom(
                onnx.helper.make_node("Identity", gathers[gather].input[:1], gathers[gather].output)
            )

        copy = copy_of(tmp_path / "out", tmp_path / text)
        edit_graph(copy / "onnx/vision_encoder.onnx", skip_reordering)
        assert text in finding_of(check(copy, rope_only=True), "rope-positions").message

    edit_graph(
        files / "embed_tokens.onnx",
        lambda graph: edit_initializer(graph, graph.initializer[0].name, np.negative),
    )
    report = check(tmp_path / "out", tmp_path / "model")
    assert [file.part for file in report.files if not file.passed] == ["embeddings"]


def test_a_model_that_is_more_than_its_three_files_is_refused(tmp_path):
    tower = TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    saved(
        tmp_path / "model",
        WITH_IMAGES,
        "qwen3_vl",
        text_config=SIZES | MROPE | {"head_dim": 16},
        vision_config=tower,
        **MARKERS,
    )
    with pytest.raises(UnsupportedError, match="takes more from an image"):
        backbone(tmp_path / "model", f"{tmp_path}/out/")
    assert not (tmp_path / "out").exists()
