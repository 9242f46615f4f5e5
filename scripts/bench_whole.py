"""A whole DINOv3-S with random weights: `backbone` beside transformers' own exporter."""

import copy
import json
import os
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import onnxslim
import torch
from transformers.exporters import OnnxConfig, OnnxExporter

import rope_export
from rope_export.backbones.loading.resolve import load_backbone
from rope_export.benchmark.timing import median_seconds, runner

CONFIG = {"model_type": "dinov3_vit", "hidden_size": 384, "num_attention_heads": 6, "num_register_tokens": 4}
SIDES = 224, 512, 1024
TARGETS = "portable", "fused", "onnxruntime"
# The first is transformers' default, and the baseline.
PEERS = {
    "transformers": ("sdpa", {}),
    "with ort_fusions": ("sdpa", {"ort_fusions": "cpu"}),
    "at opset 23": ("sdpa", {"opset_version": 23}),
}


def peers(model, folder):
    image = {"pixel_values": torch.randn(2, 3, 64, 96)}
    for name, (attention, options) in PEERS.items():
        own = copy.deepcopy(model)
        own.set_attn_implementation(attention)
        exported = OnnxExporter().export(own, dict(image), OnnxConfig(dynamic=True, **options))
        onnx_ir.save(exported.program, folder / name, "protobuf")
        yield name
    onnx.save(
        onnxslim.slim(onnx.load(folder / "transformers", "protobuf")), folder / "with onnxslim", "protobuf"
    )
    yield "with onnxslim"


def share_of_products(file, feeds):
    """Of the time in onnxruntime's profile, that of the matrix products and the attention kernel."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    options.profile_file_prefix = str(file)
    session = onnxruntime.InferenceSession(file, options)
    for _ in range(2):
        session.run(None, feeds)
    nodes = [
        event for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"
    ]
    products = (node for node in nodes if re.search("MatMul|Attention|Conv", node["args"]["op_name"]))
    return sum(node["dur"] for node in products) / sum(node["dur"] for node in nodes)


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        model = load_backbone(folder).module
        others = list(peers(model, folder))
        for target in TARGETS:
            rope_export.backbone(model, folder / target, target=target).raise_for_failure()
        names = [*others, *TARGETS]
        print(
            "Nodes:",
            ", ".join(f"{name} {len(onnx_ir.load(folder / name, 'protobuf').graph)}" for name in names),
        )

        for side, threads in [*((side, 1) for side in SIDES), (SIDES[-1], min(os.cpu_count(), 4))]:
            feeds = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)}
            medians = median_seconds(
                {name: runner(folder / name, feeds, threads=threads) for name in names}, 20, 3
            )
            best = min(medians[name] for name in others)
            ratios = ", ".join(f"{name} {best / seconds:.2f}x" for name, seconds in medians.items())
            print(f"{side} px, {threads} threads, the best peer in {best * 1e3:.0f} ms: {ratios}")
            if threads == 1:
                print(f"  Products and attention: {share_of_products(folder / TARGETS[-1], feeds):.0%}")


if __name__ == "__main__":
    main()
