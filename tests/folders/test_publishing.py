import json

import numpy as np
import onnx
import pytest
from model_folders import contents, read_json

from rope_export import RequestError
from rope_export.folders.publishing import publish_model
from rope_export.system.output_folder import writing_folder

pytestmark = pytest.mark.quick
WEIGHTS = onnx.numpy_helper.from_array(np.ones(1000, np.float32), "w")


def publish(folder, graph, theta=1e4, others=(), force=False):
    js_settings = {"dtype": graph, "use_external_data_format": {graph: 0}}
    with writing_folder(folder, "backbone", force) as output:
        output.place("config.json").write_text(
            json.dumps({"theta": theta, "transformers.js_config": js_settings})
        )
        for name in (f"onnx/{graph}", *others):
            output.place(name).write_text(name)
        publish_model(output)


def names_in(folder):
    return {path.name for path in contents(folder) if not path.name.startswith(".")}


def test_another_precision_joins_the_first(tmp_path):
    for graph in ("model.onnx", "model_q4.onnx", "model.onnx"):
        publish(tmp_path, graph)
    assert names_in(tmp_path) == {"config.json", "model.onnx", "model_q4.onnx"}
    assert read_json(tmp_path / "config.json")["transformers.js_config"] == {
        "dtype": "model.onnx",
        "use_external_data_format": {"model.onnx": 0, "model_q4.onnx": 0},
    }


def test_a_graph_that_stays_never_gets_another_config(tmp_path):
    publish(tmp_path, "model.onnx")
    before = contents(tmp_path)
    with pytest.raises(RequestError, match="onnx was made for it"):
        publish(tmp_path, "model_q4.onnx", theta=1e6, force=True)
    assert contents(tmp_path) == before


def test_a_replaced_model_leaves_no_file_of_its_tokenizer(tmp_path):
    publish(tmp_path, "model.onnx", others=["added_tokens.json"])
    publish(tmp_path, "model.onnx", theta=1e6)
    assert names_in(tmp_path) == {"config.json", "model.onnx"}


@pytest.mark.parametrize(
    ("name", "cause"), [("kept.onnx", "holds the weights of"), ("kept.bak", "still be needed")]
)
def test_the_data_of_a_graph_that_was_set_aside_is_not_replaced(tmp_path, name, cause):
    def publish_with_data():
        with writing_folder(tmp_path, "fix", force=name == "kept.onnx") as output:
            model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [WEIGHTS]))
            onnx.save(
                model, output.place("model.onnx"), save_as_external_data=True, location="model.onnx.data"
            )
            publish_model(output)

    publish_with_data()
    (tmp_path / "model.onnx").rename(tmp_path / name)
    with pytest.raises(RequestError, match=cause):
        publish_with_data()
