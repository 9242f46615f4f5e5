"""Each analysis is made to raise in turn, and no wrong file passes."""

import functools
import inspect
import os
import random
import sys
from contextlib import contextmanager, suppress

import onnx
import pytest
from decoders import decoder_export
from net_reference import Net, spec_file
from nets import net_file
from small_models import model_of
from support import edited, graph_of

from rope_export import check
from rope_export.core.errors import NotRunError, RequestError, RunError
from rope_export.detect.rotations.terms import NotRopeError
from rope_export.detect.tables.sampling import Sampler
from rope_export.runtimes.weightless.evaluator import UnknownError

ANALYSES = ("rope_export.detect", "rope_export.verification", "rope_export.runtimes", "rope_export.rules")
# The errors that some caller expects. Any other ends the run, with no verdict.
ERRORS = (RunError, UnknownError, NotRunError, NotRopeError, lambda text: RequestError(text, ""))
NET = Net(layers=1, context=64)
# By default the seed decides which functions raise for each file, and which kind of error.
EVERY_ERROR = bool(os.environ.get("EVERY_ERROR"))
KINDS_EACH = len(ERRORS) if EVERY_ERROR else 1
SAMPLED_FUNCTIONS = 80


def net(folder, **fault):
    return net_file(NET, folder / "m.onnx", **fault), spec_file(NET, folder / "rope.toml")


def claiming_a_shorter_range(folder):
    file, spec = net(folder, wrap=32)
    model = onnx.load(file)
    model.metadata_props.add(key="rope_export.valid_range", value='{"max_position": 31}')
    onnx.save(model, file)
    return file, spec


def heads_for_tokens(folder):
    """Only the way from the projection to the scores is wrong."""
    file, spec = net(folder, positions="past")
    model = onnx.load(file)
    at, node = next((at, n) for at, n in enumerate(model.graph.node) if n.op_type == "Transpose")
    result = node.output[0]
    node.output[0] = "transposed"
    model.graph.node.insert(at + 1, onnx.helper.make_node("Shape", ["transposed"], ["wanted"]))
    model.graph.node.insert(at + 2, onnx.helper.make_node("Reshape", [node.input[0], "wanted"], [result]))
    onnx.save(model, file)
    return file, spec


def bare_with_its_heads_mixed(folder):
    (folder / "m.onnx").write_bytes(graph_of("llama-2", "fused", max_position=63))
    nodes = "shape = Shape(q) t = Transpose<perm = [0, 2, 1, 3]>(before) q_rot = Reshape(t, shape)"
    return edited(folder / "m.onnx", nodes, rename="q_rot"), "llama-2"


def window_too_long(folder):
    model = model_of(
        "llama", folder, logits=True, model_type="mistral", sliding_window=8, max_position_embeddings=64
    )
    return decoder_export(model, folder / "m.onnx", fault="twice the window"), folder / "llama"


WRONG_FILES = {
    "a window": window_too_long,
    "theta": functools.partial(net, theta=5e3),
    "a short table": functools.partial(net, tables="stored", rows=32),
    "no offset": functools.partial(net, spelling="grouped query", offset=False),
    "a claim": claiming_a_shorter_range,
    "wiring": heads_for_tokens,
    "a bare graph": bare_with_its_heads_mixed,
}


def analyses():
    """Yield every function, method and property of those packages."""
    for name, module in list(sys.modules.items()):
        if name.startswith(ANALYSES):
            classes = [each for each in vars(module).values() if inspect.isclass(each)]
            for member in (each for owner in (module, *classes) for each in vars(owner).values()):
                for part in ("fget", "func", "__func__"):
                    member = getattr(member, part, member)
                if inspect.isfunction(member) and member.__module__ == name:
                    yield member


def called_by(run):
    codes = set()
    sys.setprofile(lambda frame, event, _: codes.add(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    called = {each for each in analyses() if each.__code__ in codes}
    # The order of the imports depends on the tests that ran before, and the sample must not.
    return sorted(called, key=lambda each: (each.__module__, each.__code__.co_firstlineno, each.__qualname__))


@contextmanager
def raising(function, error):
    """Swap the function's code, since its callers hold the function itself under names of their own."""

    def give_up(*_, _error, **__):
        raise _error("it gave up")

    code = function.__code__
    defaults = function.__kwdefaults__
    function.__code__ = give_up.__code__.replace(co_freevars=code.co_freevars)
    function.__kwdefaults__ = {"_error": error}
    try:
        yield
    finally:
        function.__code__ = code
        function.__kwdefaults__ = defaults


@pytest.mark.sampled(every=6)
@pytest.mark.parametrize("name", WRONG_FILES)
def test_no_wrong_file_passes(name, tmp_path):
    file, against = WRONG_FILES[name](tmp_path)
    run = functools.partial(check, file, against=against, rope_only=True, target="onnxruntime")
    assert not run()
    functions = called_by(run)
    choose = random.Random(name)
    passes = []
    verdicts = 0
    for function in functions if EVERY_ERROR else choose.sample(functions, SAMPLED_FUNCTIONS):
        for error in choose.sample(ERRORS, KINDS_EACH):
            with raising(function, error), suppress(RunError, NotRunError, NotRopeError, RequestError):
                if run():
                    passes.append((function.__qualname__, error))
                verdicts += 1
    assert passes == []
    assert len(functions) > 100
    assert verdicts > 20


def test_tables_that_cannot_be_computed_do_not_confirm_a_shorter_range(tmp_path):
    file, spec = claiming_a_shorter_range(tmp_path)
    with raising(Sampler._sample, RunError):
        assert not check(file, against=spec, rope_only=True, target="onnxruntime")
