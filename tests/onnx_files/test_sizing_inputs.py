import onnx

from rope_export.onnx_files.dataflow import SIZING_INPUTS

NAMES_OF_SIZES = {"axes", "shape", "repeats", "pads", "split", "sizes", "size", "depth", "starts"}
NAMES_OF_SIZES |= {"image_shape", "output_shape", "dft_length"}


def test_every_input_that_onnx_names_as_a_size_is_listed():
    missing = [
        (schema.name, operand.name)
        for schema in onnx.defs.get_all_schemas()
        for index, operand in enumerate(schema.inputs)
        if operand.name in NAMES_OF_SIZES
        and index not in range(len(schema.inputs))[SIZING_INPUTS.get(schema.name, slice(0))]
    ]
    assert missing == []
