import hashlib
import json
import subprocess
import sys

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from mm_assets import open_cache
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.dataset_hub import hub  # noqa: F401
from mm_assets_tests.kit.project import run_command

# In a process of its own, since its logging closes the standard error that pytest captures.
VALIDATE = """
import sys, mlcroissant
dataset = mlcroissant.Dataset(sys.argv[1])
assert not (dataset.metadata.issues.errors or dataset.metadata.issues.warnings)
print(*(row["manifest/sample_id"].decode() for row in dataset.records("manifest")))
"""
HOSTILE = "a | b `c` <img src=x> [d](http://e) **f**"


@pytest.fixture
def chats(tmp_path):
    rows = [said("What?", "That.", images=["0.png"]), said("Two?", "2."), said("Empty?", "")]
    return Chats(tmp_path).write("rows.json", [*rows, said("Three?", "3.")])


def card(chats, **options):
    arguments = ["card", "--store", chats.store, "--output", chats.folder / "card", "--json"]
    return json.loads(run_command(*arguments, **options).stdout)


@pytest.mark.slow
def test_a_card_names_each_datasets_origin_and_licence_and_croissant_reads_its_rows(chats, hub):  # noqa: F811
    remote = Chats(chats.folder / "remote").write("data/train.json", [said("Far?", "Away.")])
    (remote.source / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense:\r\n- cc-by-nc-4.0\r\n---\r\n"
    )
    commit = hub.publish("team/far", remote.source)
    plain = Chats(chats.folder / "plain").write("x.json", [said("Near?", "Here.")])
    own = {"license": "mit", "url": "https://example.com/d", "citation": f"```\n{HOSTILE}"}
    others = {
        "far": {"source": "hf://datasets/team/far/data"},
        "near": {"source": str(plain.source)},
    }
    settings = {"datasets": {"default": own, **others}}
    Store(chats.store).mark()
    exclude(str(chats.store), [str(chats.source / "0.png")], [], "Jo Bloggs asked")
    chats.build(**settings)

    written = card(chats)

    assert written["licenses"] == {"default": "mit", "far": "cc-by-nc-4.0", "near": None}
    assert ["non-commercial" in one for one in written["warnings"]] == [True, False]
    loaded = DatasetCard.load(written["card"])
    assert loaded.data.license == ["mit", "cc-by-nc-4.0", "unknown"]
    digest = hashlib.sha256((chats.source / "rows.json").read_bytes()).hexdigest()
    metadata = (chats.folder / "card/croissant.json").read_text()
    for said_there in (commit, digest, "empty_text", HOSTILE, "https://example.com/d"):
        assert said_there in loaded.text.replace("\\|", "|")
        assert said_there in metadata
    assert not any(one in loaded.content + metadata for one in (str(chats.folder), "Bloggs"))
    page = MarkdownIt("commonmark").enable("table").render(loaded.text)
    assert not any(tag in page for tag in ("<img", "<a ", "<strong>f"))

    (chats.store / "croissant.json").write_text(metadata)
    command = [sys.executable, "-c", VALIDATE, chats.store / "croissant.json"]
    ids = subprocess.check_output(command, text=True).split()
    assert ids == list(open_cache(chats.store).manifest["sample_id"])


@pytest.mark.slow
def test_a_card_replaces_no_other_readme(chats):
    chats.build()
    assert card(chats) == card(chats)
    (chats.folder / "card/README.md").write_text("Mine.")
    assert "not a card of ours" in card(chats, status=2)["error"]
