"""Right files to mutate: small models with random weights, from several exporters."""

import shutil
import warnings

import decoders
import onnx
import onnx_ir
import small_models
import torch
import transformers
from transformers.exporters import OnnxConfig, OnnxExporter

import rope_export

# The oracle runs to the end of the context, so a longer one would only cost time.
CONTEXT = 2048
TEXT = small_models.TEXT | {"max_position_embeddings": CONTEXT}
WINDOWED = {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": TEXT,
    "mistral": TEXT | {"model_type": "mistral", "sliding_window": 40},
    "qwen3": TEXT | WINDOWED | {"model_type": "qwen3", "use_sliding_window": True},
    "gemma3": TEXT | WINDOWED | {"model_type": "gemma3_text", "query_pre_attn_scalar": 12, "rope_theta": 1e6},
    # Gemma 2's own cap of 50 would hardly touch scores of this size.
    "gemma2": TEXT
    | WINDOWED
    | {"model_type": "gemma2", "query_pre_attn_scalar": 12, "attn_logit_softcapping": 5.0},
    "modernbert": small_models.CONFIGS["modernbert"] | {"max_position_embeddings": CONTEXT},
    "dinov3": small_models.CONFIGS["dinov3"],
}


def random_model(name, folder, attention="eager"):
    """Build the model, and write its config.json into the folder."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    is_encoder = name in ("modernbert", "dinov3")
    factory = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = factory.from_config(config, attn_implementation=attention).eval()
    # With transformers' own small weights, every query would attend to all its keys alike.
    for parameter_name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=1.4 * parameter[0].numel() ** -0.5)
        elif "bias" in parameter_name:
            torch.nn.init.normal_(parameter, std=0.1)
        else:
            parameter.data += 0.6 * torch.rand_like(parameter) - 0.3
    model.config.save_pretrained(folder)
    return model


def torch_text(name, path, attention="eager", **options):
    model = random_model(name, path.parent, attention)
    output = "last_hidden_state" if name == "modernbert" else "logits"
    small_models.text_export(model, path, output=output, **options)


def torch_image(name, path, **options):
    small_models.image_export(random_model(name, path.parent), path, **options)


def written_by_hand(name, path, **layout):
    decoders.decoder_export(random_model(name, path.parent), path, **layout)


def grouped_query(name, path):
    decoders.grouped_query_export(random_model(name, path.parent), path, rows=CONTEXT)


def for_generation(name, path, opset):
    model = random_model(name, path.parent, "sdpa")
    prompt = {
        "input_ids": torch.randint(3, 100, (2, 9)),
        "attention_mask": torch.ones(2, 9, dtype=torch.int64),
    }
    config = OnnxConfig(dynamic=True, opset_version=opset)
    with warnings.catch_warnings(action="ignore"):
        exported = OnnxExporter().export_for_generation(model, prompt, config, multi_token_decode=True)
    onnx_ir.save(exported.components["decode"].program, path)


def own_backbone(name, path, **options):
    checkpoint = path.parent / "checkpoint"
    random_model(name, path.parent).save_pretrained(checkpoint)
    report = rope_export.backbone(checkpoint, output=checkpoint / path.name, **options)
    assert report.passed, report.findings
    onnx.save(onnx.load(checkpoint / path.name), path)
    shutil.rmtree(checkpoint)


# Each is an exporter, the model that it is given, and its options.
EXPORTS = {
    "llama-dynamo": (torch_text, "llama", {"position_axes": 2}),
    "llama-by-hand": (written_by_hand, "llama", {}),
    "llama-generation": (for_generation, "llama", {"opset": 23}),
    "llama-backbone": (own_backbone, "llama", {"cache": True}),
    "llama-grouped-query": (grouped_query, "llama", {}),
    "mistral-by-hand": (written_by_hand, "mistral", {"positions": "past"}),
    "mistral-grouped-query": (grouped_query, "mistral", {}),
    "qwen3-torchscript": (torch_text, "qwen3", {"dynamo": False, "position_axes": 2, "opset": 17}),
    "qwen3-dynamo-23": (torch_text, "qwen3", {"attention": "sdpa", "position_axes": 2, "opset": 23}),
    "gemma3-backbone": (own_backbone, "gemma3", {"cache": True}),
    "gemma2-dynamo": (torch_text, "gemma2", {"position_axes": 2}),
    "gemma2-backbone": (own_backbone, "gemma2", {"cache": True}),
    "modernbert-dynamo": (torch_text, "modernbert", {"attention": "sdpa"}),
    "modernbert-torchscript": (torch_text, "modernbert", {"dynamo": False}),
    "dinov3-dynamo": (torch_image, "dinov3", {}),
    "dinov3-backbone": (own_backbone, "dinov3", {}),
}


def export(name, path):
    """Write the named base to the path, and its config.json beside it."""
    exporter, model, options = EXPORTS[name]
    exporter(model, path, **options)
