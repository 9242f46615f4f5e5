"""A whole DINOv3-S with random weights: `backbone` beside transformers' own exporter."""

import copy
import json
import re
import tempfile
import time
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
SIDES = 224, 512
# The first is transformers' default, and the baseline.
PEERS = {
    "transformers": ("sdpa", {}),
    "with ort_fusions": ("sdpa", {"ort_fusions": "cpu"}),
    "with eager attention": ("eager", {}),
}


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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


def share_beside_rope(file, feeds):
    """Of the time in onnxruntime's profile, that of operators which no RoPE uses."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = True
    options.profile_file_prefix = str(file)
    session = onnxruntime.InferenceSession(file, options)
    for _ in range(5):
        session.run(None, feeds)
    nodes = [each for each in json.loads(Path(session.end_profiling()).read_text()) if each["cat"] == "Node"]
    beside = (each for each in nodes if re.search("MatMul|Softmax|Gelu|Norm|Conv", each["args"]["op_name"]))
    return sum(each["dur"] for each in beside) / sum(each["dur"] for each in nodes)


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        model = load_backbone(folder).module
        names = [*peers(model, folder), "portable", "fused"]
        axes = {"pixel_values": dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)}
        example = (torch.randn(2, 3, 64, 96),)
        exports = {
            "bare": lambda: torch.onnx.export(
                model, example, folder / "bare", dynamic_shapes=axes, verbose=False
            ),
            **{
                target: lambda t=target: rope_export.backbone(model, folder / t, target=t).raise_for_failure()
                for target in names[-2:]
            },
        }
        rounds = [{name: timed(work) for name, work in exports.items()} for _ in range(3)]
        for target in names[-2:]:
            ratios = sorted(each[target] / each["bare"] for each in rounds)
            print(f"backbone for {target}, against a bare export:", ", ".join(f"{x:.2f}" for x in ratios))
        for side in SIDES:
            feeds = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)}
            medians = median_seconds({name: runner(folder / name, feeds) for name in names}, 1)
            print(
                f"{side} px:",
                ", ".join(f"{n} {medians[names[0]] / each:.2f}x" for n, each in medians.items()),
            )
            share = share_beside_rope(folder / names[0], feeds)
            print(f"  {share:.0%} of the baseline is not RoPE, which allows {1 / share:.2f}x at most")


if __name__ == "__main__":
    main()
