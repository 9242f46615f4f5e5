"""TensorRT-RTX's builder, which needs no GPU once it is told the chip."""

from collections.abc import Sequence
from typing import Any

from rope_export.core.dtypes import Arrays
from rope_export.core.errors import RunError, choose
from rope_export.runtimes.session import MAX_MESSAGE_LENGTH, Content, Session, Setup, as_file


class TensorRtSession(Session):
    """Builds a graph, and cannot run it."""

    def __init__(self, content: Content, setup: Setup) -> None:
        import tensorrt_rtx_libs  # noqa: F401 - it loads the libraries of the bindings

        # isort: split
        import tensorrt_rtx_bindings as trt

        errors: list[str] = []

        class Log(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                    errors.append(message)

        chips = {
            name.lower(): chip for name, chip in trt.ComputeCapability.__members__.items() if "SM" in name
        }
        chip = chips[choose("chip", setup.chip, chips)]
        log = Log()
        builder = trt.Builder(log)
        network = builder.create_network(0)
        config = builder.create_builder_config()
        config.num_compute_capabilities = 1
        config.set_compute_capability(chip, 0)

        parser = trt.OnnxParser(network, log)
        with as_file(content) as path:
            if not parser.parse_from_file(str(path)):
                on_one_line = " ".join(str(parser.get_error(0)).split())
                raise RunError(on_one_line[:MAX_MESSAGE_LENGTH])

        _add_profile(builder, network, config, setup.examples)
        if builder.build_serialized_network(network, config) is None:
            last_error = errors[-1] if errors else ""
            raise RunError(f"TensorRT did not build the graph. {last_error[:MAX_MESSAGE_LENGTH]}")


def _add_profile(builder: Any, network: Any, config: Any, examples: Sequence[Arrays]) -> None:
    """Tell the builder the least, the usual and the greatest shape of each dynamic input."""
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        small, large = (example[tensor.name] for example in examples)
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *(array.ravel().tolist() for array in (small, large, large)))
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, small.shape, large.shape, large.shape)
    config.add_optimization_profile(profile)
