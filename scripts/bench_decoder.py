"""SmolLM2-135M-Instruct with a KV cache: our files beside onnxruntime-genai, which must be installed.

It also decodes with each file, and gives the time to a verdict and the cost of a mixture of experts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from rope_export.backbones.loading.resolve import load_backbone
from rope_export.benchmark.peak_memory import peak_bytes
from rope_export.benchmark.timing import median_seconds, runner
from rope_export.core.scenarios import Step
from rope_export.core.sizes import Size
from rope_export.onnx_files.reading import open_without_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = "fused", "onnxruntime", "genai"
WORK = {"prompt of 2,048": (2048, 0), "1 after 128": (1, 128), "1 after 2,048": (1, 2048)}
NEW_TOKENS = 48
SMALL = {"model_type": "llama", "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 128, "vocab_size": 300}
# Its weights take 8 MB.
EXPERTS = SMALL | {"model_type": "qwen3_moe", "hidden_size": 128, "num_attention_heads": 4}
EXPERTS |= {"num_hidden_layers": 2, "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 160}


def cpu_seconds(*arguments):
    """Run a module in one thread, and return the time of it and its children."""
    command = [sys.executable, "-m", *map(str, arguments)]
    before = os.times()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def export(model, file, *options):
    return cpu_seconds("rope_export", "backbone", model, "-o", file, "--random-weights", *options)


def decoded(file, prompt):
    """Decode greedily, with a cache that grows."""
    session = onnxruntime.InferenceSession(file)
    names = {value.name for value in session.get_inputs()}
    pasts = [value for value in session.get_inputs() if value.name.startswith("past")]
    cache = {past.name: np.zeros((1, past.shape[1], 0, past.shape[3]), np.float32) for past in pasts}
    tokens = list(prompt)
    seen = 0
    for _ in range(NEW_TOKENS):
        feeds = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
        }
        feeds["position_ids"] = np.arange(seen, len(tokens))[None]
        logits, *presents = session.run(None, {name: feeds[name] for name in names & feeds.keys()} | cache)
        cache = dict(zip(cache, presents, strict=True))
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def decoded_by_genai(folder, file, prompt):
    """Decode in the builder's folder, with our file in the place of its own."""
    import onnxruntime_genai as genai

    os.replace(file, folder / "model.onnx")
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    length = len(prompt) + NEW_TOKENS
    parameters.set_search_options(do_sample=False, max_length=length, past_present_share_buffer=True)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def smollm(folder):
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    files = {"builder": folder / "builder" / "model.onnx"}
    cpu_seconds(
        "onnxruntime_genai.models.builder", "-i", source, "-o", folder / "builder", "-p", "fp32", "-e", "cpu"
    )
    for target in TARGETS:
        files[target] = folder / f"{target}.onnx"
        seconds = export(source, files[target], "--cache", "--target", target)
        print(f"{target}: {len(ir.load(files[target]).graph)} nodes, verified in {seconds:.0f} CPU seconds")

    feeders = {name: open_without_weights(file).feeder for name, file in files.items()}
    for work, (tokens, past) in WORK.items():
        step = Step(Size(tokens), past=past)
        medians = median_seconds(
            {name: runner(files[name], feeders[name].feeds(step)) for name in files}, 10, 3
        )
        ratios = ", ".join(f"{name} {medians['builder'] / medians[name]:.2f}x" for name in TARGETS)
        print(f"{work}: builder {medians['builder'] * 1e3:.1f} ms, {ratios}")

    prompt = AutoTokenizer.from_pretrained(source)("The three largest cities of France are")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    limits = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    expected = model.generate(torch.tensor([prompt]), do_sample=False, **limits)[0].tolist()
    for target in TARGETS:
        print(f"{target} decodes as transformers does: {decoded(files[target], prompt) == expected}")
    by_genai = decoded_by_genai(folder / "builder", files["genai"], prompt)
    is_same = by_genai == expected[: len(by_genai)]
    print(f"So does onnxruntime-genai, for {len(by_genai) - len(prompt)} tokens: {is_same}")


def config_folder(folder, name, config):
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(config))
    return folder / name


def depth(folder):
    seconds = {}
    for layers in (4, 32):
        model = config_folder(folder, f"layers-{layers}", SMALL | {"num_hidden_layers": layers})
        seconds[layers] = export(model, model / "model.onnx", "--cache")
    print(f"32 layers take {seconds[32]:.0f} CPU seconds, {seconds[32] / seconds[4]:.2f} times as long as 4.")


def experts(folder):
    source = config_folder(folder, "experts", EXPERTS)
    file = source / "model.onnx"
    export(source, file, "--target", "fused")
    feeds = open_without_weights(file).feeder.feeds(Step(Size(512)))
    model = load_backbone(source).module
    inputs = {name: torch.tensor(array) for name, array in feeds.items()}
    torch.set_num_threads(1)
    with torch.no_grad():
        medians = median_seconds({"eager": lambda: model(**inputs), "ours": runner(file, feeds)}, 3)
    print(
        f"A mixture of experts of {file.stat().st_size / 1e6:.0f} MB at 512 tokens: "
        f"{peak_bytes(file, feeds, 'cpu', {}) / 1e6:.0f} MB, "
        f"{medians['eager'] / medians['ours']:.2f} times eager's speed."
    )


def main():
    parts = {"smollm": smollm, "depth": depth, "experts": experts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as name:
        for part in [only] if only else parts:
            parts[part](Path(name))


if __name__ == "__main__":
    main()
