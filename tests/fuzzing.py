"""Runs `check` and `fix` on damaged files, each in a process with a cap on time and memory.

python tests/fuzzing.py [COUNT [FIRST_SEED]]
"""

import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from net_reference import Net
from nets import net_file

import rope_export.api.check
import rope_export.api.fix  # noqa: F401 - once, and not in every process
from rope_export.cli.main import main

MAX_SECONDS = 90
MAX_BYTES = 6 * 2**30
SPELLINGS = "halves", "onnx ids", "subgraph", "function", "grouped query", "quantized", "2x2 einsum"
OPERATORS = (
    "Tile",
    "Loop",
    "If",
    "Sin",
    "Reshape",
    "Gather",
    "RotaryEmbedding",
    "Constant",
    "Slice",
    "Nonsense",
)
NUMBERS = 0, -1, 1, 3, 99, 2**31, -(2**62)


def fields(message):
    """Every field that is set, as its message and its descriptor."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from fields(each)


def mutate_field(model, choose):
    by_kind = {}
    for message, field in fields(model):
        by_kind.setdefault(field.full_name, []).append((message, field))
    message, field = choose(choose(list(by_kind.values())))
    own = getattr(message, field.name)
    names = [name for node in model.graph.node for name in node.output]
    texts = OPERATORS if field.name == "op_type" else ["", "\x1b[31m", *names[:9], *names[-3:], "input_ids"]
    others = {
        field.TYPE_STRING: texts,
        field.TYPE_BYTES: [b"", b"\xff" * 8],
        field.TYPE_FLOAT: [float("nan")],
    }
    others = others.get(field.type, NUMBERS if field.type == field.TYPE_INT64 else range(-1, 30))
    at = choose(range(len(own))) if field.is_repeated else None
    if choose([True, False, False]) or (field.message_type and at is None):
        message.ClearField(field.name) if at is None else own.pop(at)
    elif field.message_type:
        own.append(own[at]) if choose([True, False]) else own.pop(at)
    elif at is not None:
        own[at] = choose(others)
    elif not field.enum_type:
        setattr(message, field.name, choose(others))


def damaged(seed, path):
    draws = random.Random(seed)
    model = onnx.load(net_file(Net(spelling=draws.choice(SPELLINGS), layers=1), path))
    for _ in range(draws.choice([1, 1, 1, 2, 3])):
        mutate_field(model, draws.choice)
    content = bytearray(model.SerializeToString())
    for _ in range(draws.choice([0, 0, 0, 0, 1, 3])):
        content[draws.randrange(min(len(content), 4000))] = draws.randrange(256)
    path.write_bytes(content)


def outcome(seed, *options):
    """The exit status, or what went wrong."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        damaged(seed, folder / "m.onnx")
        command = [["check"], ["fix", "-o", "out.onnx"], ["check", "--target", "onnxruntime"]][seed % 3]
        if not (child := os.fork()):
            os.chdir(folder)
            for stream in (1, 2):
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
            signal.alarm(MAX_SECONDS)
            sys.argv[1:] = [*command, "m.onnx", "--json", "r.json", *options]
            try:
                main()
            except SystemExit as ending:
                sys.stdout.flush()
                os._exit(ending.code)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log = (folder / "log").read_bytes()
    if status not in (0, 1, 2) or any(
        alarm in log for alarm in (b"Traceback", b"could not be finished", b"\x1b")
    ):
        return f"seed {seed}, status {status}: {log[-1500:].decode(errors='replace')}"
    return "2, after a crash" if b"was ended by" in log else str(status)


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], *["2000", "0"][len(sys.argv) - 1 :]])
    tally = Counter()
    for seed in range(first, first + count):
        if len(result := outcome(seed)) > 20:
            print(outcome(seed, "--verbose"), flush=True)
        tally["faults" if len(result) > 20 else result] += 1
    print(dict(tally), flush=True)
    sys.exit(bool(tally["faults"]))
