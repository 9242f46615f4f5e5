"""The time to a verdict, and the peak memory, on files of Llama 3.1 8B's shape and on small decoders.

python scripts/bench_reading.py [FOLDER] [--only reading|million|fix|targets]

Each time is in CPU seconds, and is also given as a multiple of the first row of its table. FOLDER keeps the
exports for the next run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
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
MILLION = 10**6
TARGETS = ("portable", "onnxruntime", "fused", "coreml")
# The settings of the tests' small decoder for each kind of file. Its heads have as many channels as Llama's.
SMALL_DECODERS = {
    "position_ids": {},
    "Positions from the past": {"positions": "past"},
    "Positions from the mask": {"positions": "mask"},
    "GroupQueryAttention with stored tables": {"positions": "past", "spelling": "grouped query"},
}
# Each row of a table has a title, and the arguments for Python.
Commands = dict[str, Sequence[str | Path]]
LARGEST_EMBEDDED_BYTES = 1024


def export_llama(folder: Path, name: str, input_names: list[str]) -> None:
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
    program = torch.onnx.export(
        Logits(model).eval(),
        tuple(torch.ones(2, 9, dtype=torch.int64) for _ in input_names),
        input_names=input_names,
        output_names=["logits"],
        dynamic_shapes=(tuple(dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for _ in input_names),),
        verbose=False,
    )
    offset = 0
    for weight, value in program.model.graph.initializers.items():
        if (tensor := value.const_value).nbytes > LARGEST_EMBEDDED_BYTES:
            value.const_value = ir.ExternalTensor(
                "model.onnx.data", offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=weight
            )
            offset += tensor.nbytes
    ir.save(program.model, folder / name)


def export_small_decoders(folder: Path) -> None:
    """Write each kind with a million positions, a spec that it has, and one with a scaling that it lacks."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from net_reference import Net, spec_file
    from nets import net_file

    shape = {"head_dim": 128, "pairs": 64, "layers": 1, "context": MILLION + 1}
    for number, settings in enumerate(SMALL_DECODERS.values()):
        net_file(Net(**shape, **settings), folder / f"small-{number}.onnx")
    spec_file(Net(**shape), folder / "small.toml")
    spec_file(Net(**shape, factor=4.0), folder / "scaled.toml")


def export_all(folder: Path) -> None:
    export_llama(folder, "model.onnx", ["input_ids", "attention_mask", "position_ids"])
    export_llama(folder, "prompt-only.onnx", ["input_ids", "attention_mask"])
    export_small_decoders(folder)


def rope_only(file: Path, source: Path | str, *options: str) -> list[str | Path]:
    return ["-m", "rope_export", "check", file, "--rope-only", "--against", source, *options]


def reading(folder: Path) -> Commands:
    without_torch = "import sys; sys.modules['torch'] = None; from rope_export.cli.main import main; main()"
    _, _, *against_spec = rope_only(folder / "model.onnx", "llama-3.1")
    return {
        "Importing transformers' Llama": ["-c", "from transformers import LlamaForCausalLM"],
        "Against its config.json": rope_only(folder / "model.onnx", folder / "config.json"),
        "Against a spec, with torch blocked": ["-c", without_torch, *against_spec],
    }


def a_million_positions(folder: Path) -> Commands:
    config = folder / "config.json"
    options = ["--max-position", str(MILLION), "--target", "onnxruntime"]
    commands: Commands = {
        "Llama, over its own 131,072 positions": rope_only(folder / "model.onnx", config),
        "Llama": rope_only(folder / "model.onnx", config, *options),
        "Llama with no position_ids and no cache": rope_only(folder / "prompt-only.onnx", config, *options),
    }
    for number, kind in enumerate(SMALL_DECODERS):
        commands[kind] = rope_only(folder / f"small-{number}.onnx", folder / "small.toml", *options)
    return commands


def fixing(folder: Path) -> Commands:
    commands: Commands = {}
    for number, kind in enumerate(SMALL_DECODERS):
        for last in (MILLION, 10 * MILLION):
            files = [folder / f"small-{number}.onnx", "-o", folder / "fixed.onnx"]
            options = [
                "--against",
                folder / "scaled.toml",
                "--target",
                "onnxruntime",
                f"--max-position={last}",
            ]
            commands[f"{kind}, up to {last:,}"] = ["-m", "rope_export", "fix", *files, *options]
    return commands


def several_targets(folder: Path) -> Commands:
    options = [f"--target={target}" for target in TARGETS]
    return {
        "One target": rope_only(folder / "model.onnx", folder / "config.json", options[0]),
        "Four targets": rope_only(folder / "model.onnx", folder / "config.json", *options),
    }


# Each table has its commands, and the number of times that they are run.
TABLES: dict[str, tuple[Callable[[Path], Commands], int]] = {
    "reading": (reading, ROUNDS),
    "million": (a_million_positions, 1),
    "fix": (fixing, 1),
    "targets": (several_targets, ROUNDS),
}


def measured(arguments: Sequence[str | Path]) -> tuple[float, float, int]:
    """Return the CPU seconds, the peak in GB, and the exit status, which is 1 for a file that fails."""
    command = [sys.executable, "-P", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    if status not in (0, 1):
        raise subprocess.CalledProcessError(status, command)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, status


def print_table(commands: Commands, round_count: int) -> None:
    rounds = [{title: measured(command) for title, command in commands.items()} for _ in range(round_count)]
    print("| What | CPU seconds | Ratio | Peak memory | Exit status |\n|---|---|---|---|---|")
    first_median = None
    for title in commands:
        seconds, peaks, statuses = zip(*(results[title] for results in rounds), strict=True)
        median = statistics.median(seconds)
        first_median = first_median or median
        ratio = median / first_median
        print(f"| {title} | {median:.1f} | {ratio:.2f} | {max(peaks):.2f} GB | {max(statuses)} |")
    print(flush=True)


def main(folder: Path, only: str | None) -> None:
    # The last file to be written shows that they all are.
    if not (folder / "scaled.toml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, __file__, "--export", folder], check=True)
    for name, (commands_for, round_count) in TABLES.items():
        if only in (None, name):
            print_table(commands_for(folder), round_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", choices=TABLES)
    parser.add_argument("--export", action="store_true", help="Only write the files.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.export:
            export_all(given.folder)
        else:
            main(given.folder or Path(scratch), given.only)
