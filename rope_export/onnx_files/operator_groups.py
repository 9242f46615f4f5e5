"""The groups of operators and types that several analyses treat alike, by the names that `operator` gives."""

import onnx_ir as ir

GROUP_QUERY_ATTENTION = "com.microsoft:GroupQueryAttention"
MULTI_HEAD_ATTENTION = "com.microsoft:MultiHeadAttention"
SPARSE_ATTENTION = "com.microsoft:SparseAttention"

# These read rows of a table, such as an embedding.
ROW_LOOKUPS = ("Gather", "com.microsoft:GatherBlockQuantized")
# These write elements at given indices. A cache may also be written by TensorScatter.
SCATTERS = ("ScatterND", "ScatterElements")
CACHE_WRITERS = ("TensorScatter", *SCATTERS)

# Each takes triples of a tensor, its scale and its zero point, and then the result's scale and zero point.
# They are named without their domain.
QUANTIZED_OPERATORS = ("QLinearMatMul", "QLinearAdd", "QLinearMul", "QLinearSigmoid")
# At this accuracy_level, MatMulNBits quantizes its input and multiplies in int8.
INT8_ARITHMETIC = 4

HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
HALF_TYPE_NAMES = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
RANDOM_OPERATORS = (
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial",
)  # fmt: skip
QUANTIZERS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "com.microsoft:QuantizeLinear",
    "com.microsoft:DequantizeLinear",
)
RUNTIME_DOMAIN = "com.microsoft"
