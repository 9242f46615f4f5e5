"""Folders as people keep them, and what the real consumers make of them."""

import json
import shutil

import numpy as np
import onnx
import torch
import transformers
from decoders import grouped_query_export
from small_models import TEXT, model_of
from support import write_json

from rope_export.backbones.loading.random_weights import initialised

SIZES = {key: value for key, value in TEXT.items() if key not in ("model_type", "rope_theta")}
GENAI_DECODER = {
    "filename": "model.onnx",
    "session_options": {"provider_options": []},
    "head_size": 16,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}


def saved(folder, auto_class, model_type, **settings):
    """A small checkpoint, with weights that are large enough for RoPE to matter."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = initialised(lambda: auto_class.from_config(config, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    return model


def builders_folder(parent, name="llama"):
    """A folder like that of genai's builder, with the config beside it, and the model."""
    model = model_of(name, parent, logits=True)
    folder = parent / name
    grouped_query_export(model, folder / "model.onnx")
    settings = {"type": "llama", "context_length": 512, "vocab_size": 101, "decoder": GENAI_DECODER}
    settings |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    write_json(folder / "genai_config.json", {"model": settings, "search": {"max_length": 512}})
    write_json(folder / "tokenizer_config.json", {"model_max_length": 512})
    return folder, model


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, edit):
    document = read_json(path)
    edit(document)
    write_json(path, document)


def edit_graph(path, edit):
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, path)


def edit_initializer(graph, name, edit):
    [tensor] = (tensor for tensor in graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(edit(onnx.numpy_helper.to_array(tensor)), name))


def edit_table(path, function, edit):
    """Change the cos or the sin table that a file's GroupQueryAttention nodes share."""

    def edit_in(graph):
        attention = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
        edit_initializer(graph, attention.input[{"cos": 7, "sin": 8}[function]], edit)

    edit_graph(path, edit_in)


def copy_of(folder, parent):
    return shutil.copytree(folder, parent / "copy")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_genai_generates_as(folder, model, prompt_tokens, new_tokens=12):
    import onnxruntime_genai as genai

    prompt = np.random.default_rng(0).integers(3, 100, prompt_tokens)
    expected = model.generate(torch.tensor(prompt)[None], max_new_tokens=new_tokens, do_sample=False)[
        0
    ].tolist()

    loaded = genai.Model(str(folder))
    parameters = genai.GeneratorParams(loaded)
    parameters.set_search_options(max_length=len(expected), do_sample=False)
    generator = genai.Generator(loaded, parameters)
    generator.append_tokens(prompt.astype(np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    assert len(expected) == prompt_tokens + new_tokens
    assert generator.get_sequence(0).tolist() == expected
