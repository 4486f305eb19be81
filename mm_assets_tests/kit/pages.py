"""Writing a project's report, and reading the page back as a tree."""

import base64
import io
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin
from xml.etree.ElementTree import TreeBuilder

from PIL import Image
from starlette.testclient import TestClient

from mm_assets.errors import ShardError
from mm_assets.report import write_report
from mm_assets.report.browser import make_app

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


def parsed(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


class Browser:
    """Asks the browser of `mm-assets ui` for pages, within this process."""

    def __init__(self, project):
        self.client = TestClient(make_app(str(project.store)), "http://127.0.0.1")

    def get(self, path, status=200, **query):
        """The page's `main` and `nav`. `path` may be a link of the page before."""
        self.url = urljoin(getattr(self, "url", "/"), path)
        self.answer = self.client.get(self.url, params=query or None)
        assert self.answer.status_code == status, self.answer.text.partition("<main>")[2]
        return parsed(self.answer.text).find("body")

    def places(self, path, **query):
        """Of every row of a list, by turning its pages."""
        page, found = self.get(path, **query), []
        while True:
            found += [words(entry.find(".//a")) for entry in having(page, "entry")]
            if (following := page.find(".//a[@rel='next']")) is None:
                return found
            page = self.get(following.get("href"))


class Page:
    def __init__(self, project, release=None, choice=None, samples=None):
        self.path = project.folder / "report.html"
        self.report = write_report(str(project.store), self.path, release, None, choice, samples)
        self.root = parsed(self.path.read_text(encoding="utf-8"))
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


def marks(element):
    return [text(mark) for mark in having(element, "match")]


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
