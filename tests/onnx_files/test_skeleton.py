"""A file that is read without its weights leaves those that it embeds on disk."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from net_reference import Net, spec_file
from nets import net_file
from onnx import helper, numpy_helper
from support import codes_of, parse_graph

from rope_export import RequestError, check
from rope_export.onnx_files.reading import open_without_weights

pytestmark = pytest.mark.quick

SHAPE = (300, 256)
# Its tables are large enough to stay on disk.
NET = Net(layers=1, context=4096, tables="stored")


def saved_with(tensor, path):
    model = parse_graph("graph (float[1] x) => (float[1] y) { y = Identity(x) }")
    model.graph.initializer.append(tensor)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ir.DataType.BFLOAT16.numpy(), np.int8, np.int64])
@pytest.mark.parametrize("is_raw", [True, False])
def test_a_tensor_has_its_values(dtype, is_raw, tmp_path):
    array = np.random.default_rng(0).integers(-100, 100, SHAPE).astype(dtype)
    tensor = numpy_helper.from_array(array, "weight")
    if not is_raw:
        tensor = helper.make_tensor("weight", tensor.data_type, SHAPE, array)
    file = open_without_weights(saved_with(tensor, tmp_path / "m.onnx"))
    read = file.model.graph.initializers["weight"].const_value
    assert isinstance(read, ir.LazyTensor) == (is_raw and dtype is not np.int64)
    assert read.numpy().dtype == array.dtype
    assert np.array_equal(read.numpy(), array)


def test_a_tensor_with_too_little_data_is_refused(tmp_path):
    tensor = numpy_helper.from_array(np.zeros(SHAPE, np.float32), "weight")
    tensor.raw_data = tensor.raw_data[:-4]
    with pytest.raises(RequestError, match="does not fill its shape"):
        open_without_weights(saved_with(tensor, tmp_path / "m.onnx"))


def test_a_truncated_file_is_refused(tmp_path):
    file = net_file(NET, tmp_path / "m.onnx")
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(RequestError, match="truncated"):
        open_without_weights(file)


def test_tables_on_disk_are_compared(tmp_path):
    spec = spec_file(NET, tmp_path / "rope.toml")
    assert check(net_file(NET, tmp_path / "right.onnx"), against=spec, rope_only=True).passed
    wrong = net_file(NET, tmp_path / "wrong.onnx", theta=5e3)
    assert "rope-frequencies" in codes_of(check(wrong, against=spec, rope_only=True))


def test_the_checker_still_sees_the_graph(tmp_path):
    model = onnx.load(net_file(NET, tmp_path / "m.onnx"))
    table = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    model.graph.node.append(helper.make_node("Add", [table.name, "input_ids"], ["ill_typed"]))
    onnx.save(model, tmp_path / "m.onnx")
    report = check(tmp_path / "m.onnx", against=spec_file(NET, tmp_path / "rope.toml"), rope_only=True)
    assert "invalid" in codes_of(report)
