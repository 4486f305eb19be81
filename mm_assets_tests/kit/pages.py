"""Writing a project's report, and reading the page back as a tree."""

import base64
import io
from contextlib import suppress
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from PIL import Image

from mm_assets.errors import ShardError
from mm_assets.report import write_report

_UNCLOSED = {"br", "img", "input", "link", "meta"}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in _UNCLOSED:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


class Page:
    def __init__(self, project, release=None, choice=None):
        self.path = project.folder / "report.html"
        self.report = write_report(str(project.store), self.path, release, choice=choice)
        parser = _Parser()
        parser.feed(self.path.read_text(encoding="utf-8"))
        self.root = parser.tree.close()
        self.findings = {finding.title: finding for finding in self.report.findings}
        self.samples = {
            card.get("id").removeprefix("sample-"): card for card in having(self.root, "sample")
        }

    def section(self, name):
        return self.root.find(f".//section[@id='{name}']")

    def table(self, section):
        rows = self.section(section).find(".//table").iter("tr")
        return [[words(cell) for cell in row] for row in rows]


def having(element, name):
    return [found for found in element.iter() if name in (found.get("class") or "").split()]


def text(element):
    return "".join(element.itertext())


def words(element):
    return " ".join(text(element).split())


def pictures(element):
    urls = [image.get("src") for held in having(element, "picture") for image in held.iter("img")]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def tokenize(project, **changes):
    """Of the shards that can be read."""
    with suppress(ShardError):
        project.run_steps("tokenized_rows", **changes)
