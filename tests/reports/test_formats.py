import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import onnx
import pytest
from markdown_it import MarkdownIt
from support import cli, parse_graph

pytestmark = pytest.mark.quick

NASTY = "[red]<img src=x> ``|*a* [l](http://x) @you \x1b[2J\n# h ]]>"
SHOWN = NASTY.replace("\x1b", "\\x1b").replace("\n", "\\n")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_text_from_a_file_stays_text_in_every_report(tmp_path):
    model = parse_graph("g (float[n] x) => (float[m] y) { r = Constant<value_ints=[2]>() y = Tile(x, r) }")
    model.graph.node[1].name = NASTY
    onnx.save(model, tmp_path / "a|b.onnx")
    kinds = "json", "junit", "markdown", "html"
    result = cli(
        "check", "a|b.onnx", "--ignore", "random", *(f"--{kind}={kind}" for kind in kinds), cwd=tmp_path
    )
    assert result.returncode == 1
    assert SHOWN in result.stdout
    texts = {kind: (tmp_path / kind).read_text() for kind in kinds}
    assert json.loads(texts["json"])["findings"][0]["node"] == NASTY
    assert json.loads(texts["json"])["ignored"] == ["random"]
    suites = ElementTree.fromstring(texts["junit"])
    assert SHOWN in next(suites.iter("failure")).get("message")
    assert suites.get("failures") == "2"
    for page in Page(texts["html"]), Page(MarkdownIt("commonmark").enable("table").render(texts["markdown"])):
        assert SHOWN in page.text
        assert "Ignored on request: random" in page.text
        assert not page.tags & {"img", "em", "script"}
