"""`check --rope-only` on a stock export of Llama 3.1 8B's shape, whose weights are absent.

python scripts/bench_reading.py [FOLDER]

The time is given as a multiple of importing transformers' Llama. FOLDER keeps the export for the next run.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
ROUNDS = 3
LARGEST_EMBEDDED_BYTES = 1024


def export(folder: Path) -> None:
    """Each weight is one zero, repeated without memory, and the file refers to data that is never written."""
    import onnx_ir as ir
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(*inputs, use_cache=False).logits

    (folder / "config.json").write_text(json.dumps(CONFIG))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.load_state_dict(
        {name: torch.zeros(1).expand(each.shape) for name, each in model.state_dict().items()}, assign=True
    )
    names = ["input_ids", "attention_mask", "position_ids"]
    program = torch.onnx.export(
        Logits(model).eval(),
        tuple(torch.ones(2, 9, dtype=torch.int64) for _ in names),
        input_names=names,
        output_names=["logits"],
        dynamic_shapes=(tuple(dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for _ in names),),
        verbose=False,
    )
    offset = 0
    for name, value in program.model.graph.initializers.items():
        if (tensor := value.const_value).nbytes > LARGEST_EMBEDDED_BYTES:
            value.const_value = ir.ExternalTensor(
                "model.onnx.data", offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=name
            )
            offset += tensor.nbytes
    ir.save(program.model, folder / "model.onnx")


def measured(*arguments: str | Path) -> tuple[float, float]:
    """Seconds, and the peak in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-P", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, arguments)
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main(folder: Path) -> None:
    if not (folder / "model.onnx").exists():
        subprocess.run([sys.executable, __file__, "--export", folder], check=True)
    check = ("check", folder / "model.onnx", "--rope-only", "--against")
    without_torch = "import sys; sys.modules['torch'] = None; from rope_export.cli.main import main; main()"
    commands = {
        "Importing transformers' Llama": ("-c", "from transformers import LlamaForCausalLM"),
        "Against its config.json": ("-m", "rope_export", *check, folder / "config.json"),
        "Against a spec, with torch blocked": ("-c", without_torch, *check, "llama-3.1"),
    }
    rounds = [{title: measured(*command) for title, command in commands.items()} for _ in range(ROUNDS)]
    seconds = {title: statistics.median(each[title][0] for each in rounds) for title in commands}
    print("| What | Seconds | Ratio | Peak memory |\n|---|---|---|---|")
    for title, median in seconds.items():
        peak = max(each[title][1] for each in rounds)
        print(f"| {title} | {median:.1f} | {median / next(iter(seconds.values())):.2f} | {peak:.2f} GB |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--export"]:
        export(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
