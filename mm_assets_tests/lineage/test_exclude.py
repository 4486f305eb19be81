"""An exclusion holds from the moment that it is recorded."""

import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.graph import run_steps
from mm_assets.lineage.audit import audit
from mm_assets.lineage.diff import diff
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.trace import trace
from mm_assets.pipeline.build import Build
from mm_assets.pipeline.progress import Progress
from mm_assets.report.card import write_card
from mm_assets.report.sample import find_sample
from mm_assets.sources import excluded
from mm_assets.store.excluded import read_exclusions
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.pins import write_pin
from mm_assets.store.releases import current_id
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.corpus import png
from mm_assets_tests.kit.pages import Page
from mm_assets_tests.kit.stores import holders

FROZEN = Path(__file__).parents[1] / "frozen"
REASON = "Jo Bloggs of Quince Lane asked"
REFUSED = r'\d excluded sample.*"mm-assets build".*--undo'


def first_id(store):
    return open_cache(store).manifest["sample_id"][0]


def test_a_release_that_lists_an_excluded_sample_opens_by_no_name_until_undo(built, monkeypatch):
    store, gone, old = str(built.store), first_id(built.store), open_cache(built.store).release
    write_pin(Store(store), "paper", old)
    assert exclude(store, [], [gone], REASON).refused == [old]
    with monkeypatch.context() as patch:
        patch.delattr(excluded, "excluded_rows")  # No reader has to search the rows.
        for release in (None, old, "paper"):
            with pytest.raises(StoreError, match=REFUSED) as refusal:
                open_cache(store, "test", release)
    assert "Bloggs" not in str(refusal.value)
    assert [fault.name for fault in audit(store).faults] == [f"releases/{old}.json"]
    assert trace(store, gone).release == old
    assert gone not in Page(built).path.read_text()
    with pytest.raises(StoreError, match="is excluded"):
        find_sample(store, gone, None, Progress())

    built.build()

    assert (len(open_cache(store)), audit(store).passed) == (5, True)
    assert (audit(store, old).passed, len(diff(store, old, "current").removed)) == (False, 1)
    shutil.rmtree(built.store / "scratch")
    with pytest.raises(StoreError, match=REFUSED):
        open_cache(store, release="paper")
    exclude(store, [], [gone], "", undo=True)
    assert (len(open_cache(store, release="paper")), len(open_cache(store))) == (6, 5)


@pytest.mark.parametrize("name", ["format-1/stores/uniar", "format-2/stores/mixed"])
def test_so_it_is_in_the_stores_of_earlier_versions(tmp_path, name):
    store = shutil.copytree(FROZEN / name, tmp_path / "store")
    exclude(str(store), [], [first_id(store)], REASON)
    with pytest.raises(StoreError, match=REFUSED):
        open_cache(store)


@pytest.mark.parametrize("moment", ["receipts/encoded_cache/", "releases/", "current"])
def test_a_build_follows_an_exclusion_that_comes_just_before_it_writes(
    new_chats, tmp_path, monkeypatch, moment
):
    chats = new_chats(tmp_path).write(
        "a.json", [said("A?", "B.", images=["2.png"]), said("C?", "D.")]
    )
    pending, served = [str(chats.source / "2.png")], []

    def interrupted(write):
        def wrapped(self, name, *more):
            if pending and name.startswith(moment):
                exclude(str(chats.store), [pending.pop()], [], REASON)
            result = write(self, name, *more)
            if name == "current":
                try:
                    served.append(len(open_cache(chats.store)))
                except StoreError:
                    served.append("refused")
            return result

        return wrapped

    for name in ("write", "swap"):
        monkeypatch.setattr(LocalFiles, name, interrupted(getattr(LocalFiles, name)))
    assert chats.build()["left_out"] == {"excluded": 1}
    assert set(served) == ({"refused", 1} if moment == "current" else {1})
    assert audit(str(chats.store)).passed


def test_a_build_follows_an_undo_and_encodes_what_comes_back(new_chats, tmp_path):
    chats = new_chats(tmp_path).write(
        "a.json", [said("A?", "B.", images=["2.png"]), said("C?", "D.")]
    )
    picture = [str(chats.source / "2.png")]
    exclude(str(chats.store), picture, [], REASON)
    with Build(chats.resolved(), "run") as build:
        list(run_steps(build, ["split_manifest"]))
        exclude(str(chats.store), picture, [], "", undo=True)
        list(run_steps(build))
    assert (len(open_cache(chats.store)), audit(str(chats.store), deep=True).faults) == (2, ())


def test_exclude_lists_the_near_copies_that_it_leaves(new_chats, tmp_path):
    chats = new_chats(tmp_path)
    smooth = Image.open(io.BytesIO(png(7))).resize((200, 200), Image.Resampling.BILINEAR)
    smooth.save(chats.source / "0.png")
    smooth.resize((120, 120)).save(chats.source / "small.jpg")
    shown = [["0.png"], ["small.jpg"], ["1.png"], ["small.jpg", "0.png"]]
    chats.write("a.json", [said("What?", "That.", images=names) for names in shown]).build()

    done = exclude(str(chats.store), [str(chats.source / "0.png")], [], REASON)

    assert ([one.row for one in done.near_copies], done.unsearched) == ([1], [])
    assert exclude(str(chats.store), [done.near_copies[0].sha256], [], REASON).near_copies == []
    away = chats.source.rename(tmp_path / "away")
    assert exclude(str(chats.store), [str(away / "0.png")], [], REASON).unsearched == ["a.json"]


def test_only_the_ledger_says_why_and_who(built):
    exclude(str(built.store), [], [first_id(built.store)], REASON)
    release = built.build()["release"]
    write_card(Store(built.store), release, built.folder / "card")
    assert Page(built).report.left_out == 1
    assert {name.split("/")[0] for name in holders(built.store, [b"Bloggs"])} == {"exclusions"}
    assert not [path for path in built.folder.glob("*.html") if "Bloggs" in path.read_text()]
    assert holders(built.folder / "card", [b"Bloggs", os.uname().nodename.encode()]) == []
    assert "1 excluded (left out)" in (built.folder / "card/croissant.json").read_text()


def test_nor_is_a_reason_handed_on_from_a_release_that_holds_it(tmp_path):
    store = Store(shutil.copytree(FROZEN / "format-2/stores/mixed", tmp_path / "store"))
    (one,) = read_exclusions(store).active.values()
    (table,) = holders(tmp_path / "store/data", [one.reason.encode()])
    write_card(store, current_id(store), tmp_path / "card")
    assert holders(tmp_path / "card", [one.reason.encode(), table.encode()]) == []
    assert one.reason not in open_cache(store.location).left_out["detail"][0]
