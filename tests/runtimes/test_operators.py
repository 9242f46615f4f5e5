import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from rope_export.runtimes.weightless.operators import Operators

pytestmark = pytest.mark.quick

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(3, 4, 5)).astype(np.float32)
ALONG = np.array([[[3, -1]], [[0, 2]]])
ROWS = np.array([[0, 1], [2, -1]])


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("GatherElements", [DATA[:2, :1], ALONG], {"axis": -1}),
        ("ScatterElements", [DATA, ALONG, -DATA[:2, :1, :2]], {"axis": 1}),
        ("ScatterElements", [DATA, ALONG, -DATA[:2, :1, :2]], {"axis": 1, "reduction": "add"}),
        ("GatherND", [DATA, ROWS], {}),
        ("GatherND", [DATA[:2], ROWS], {"batch_dims": 1}),
        ("ScatterND", [DATA, ROWS, -DATA[:2, 0]], {}),
    ],
)
def test_indexing_is_that_of_onnx(name, inputs, attributes):
    feeds = {f"i{index}": array for index, array in enumerate(inputs)}
    proto = onnx.helper.make_node(name, list(feeds), ["o"], **attributes)
    [result] = Operators({"": 18}).run(ir.serde.deserialize_node(proto), inputs)
    np.testing.assert_array_equal(result, ReferenceEvaluator(proto, opsets={"": 18}).run(None, feeds)[0])
