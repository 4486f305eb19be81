"""An exclusion of a sample holds, and takes no other, when a version reads the row otherwise."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.lineage.takedown.purge import purge
from mm_assets.store.exclusions import Content, Exclusions
from mm_assets.store.store import Store
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.stores import holders

BY_0_2 = {
    "choices.jsonl": "0143bab81a0d59660be85a61937c54174880012198df4eee11817ff8111bf21d",
    "class_label.parquet": "6ef7abbaf86b7c295247f05e944701e33bed0a227c4a04437f0270de8fa0aea5",
    "image_path.jsonl": "9ca0e2f1eb215a33b2a3c36e96ba0e801d039ed72797878fc33d26d6ceee36f4",
    "img_tag.jsonl": "e67c6cb1d375e90e060736f3055b031a557f61471d14641687b8cb292b291804",
    "json.parquet": "070cbeeeebba8f2df9386ac1627ad4f8fd90a93c292623bf2e98715f6aeecb21",
    "mask.tar": "6798dcea2957523c558f0ae465bb07c5029034495e2c8de28e96a3e933541a85",
    "pair.jsonl": "5dda78bf8f012793ccf88e708b9ffd55f3ef7d3dc06f7baadf95c3977628b5fe",
}
"""The `fields_id` that commit 0af84b6 gives the only row of each shard of `write_rows`."""
KEPT = said("Count.", "1, 2, 3.")


def ppm(grey):
    """The same bytes under any version of Pillow."""
    return b"P6 32 32 255\n" + bytes([grey]) * 3072


def write_rows(chats):
    (chats.source / "p.png").write_bytes(ppm(0))
    rows = {
        "choices": {"question": "Which?", "choices": ["a", "b"], "answer": 1, "image": "p.png"},
        "image_path": {"question": "Who?", "answer": "Jo.", "image_path": "p.png"},
        "img_tag": said("<img>p.png</img>Where?", "Here."),
        "pair": said("Why?", "So.", rejected_messages=said("Why?", "No.")["messages"]),
    }
    for name, row in rows.items():
        chats.write(f"{name}.jsonl", [row])
    names = {"answer": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    about = {"huggingface": json.dumps({"info": {"features": names}})}
    table = pa.table({"question": ["What?"], "answer": [1]}, metadata=about)
    pq.write_table(table, chats.source / "class_label.parquet")
    parts = pa.array(['{"type": "text", "text": "Yellow."}'], pa.json_())
    content = pa.ListArray.from_arrays([0, 1, 2], pa.concat_arrays([parts, parts]))
    turns = pa.StructArray.from_arrays([["user", "assistant"], content], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns)})
    pq.write_table(table, chats.source / "json.parquet")
    with tarfile.open(chats.source / "mask.tar", "w") as tar:
        for name, data in {"a.png": ppm(1), "a.mask.png": ppm(2), "a.txt": b"Grey."}.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("actions", [["exclude"], ["exclude", "purge"]], ids=" ".join)
def test_what_0_2_excluded_stays_out(new_chats, tmp_path, actions):
    write_rows(chats := new_chats(tmp_path).write("kept.jsonl", [KEPT]))
    exclusions = Exclusions(Store(chats.store).files)
    entries = [
        Content(kind="sample", digest=f"{number:064}", also=digest)
        for number, digest in enumerate(BY_0_2.values())
    ]
    for action in actions:
        exclusions.add(action, entries, "Asked for")
    exclusions.save()
    cache = chats.cache()
    assert (sorted(cache.left_out["shard"]), len(cache)) == (sorted(BY_0_2), 1)
    assert bool(holders(chats.store, [b"Yellow."])) == ("purge" not in actions)


@pytest.mark.parametrize("kind", ["sample", "image"])
def test_a_purge_reaches_back_to_a_release_that_did_not_read_the_picture(new_chats, tmp_path, kind):
    rows = [{"question": f"Who is {n}?", "answer": "Jo.", "image_path": f"{n}.png"} for n in (1, 2)]
    chats = new_chats(tmp_path).write("a.jsonl", rows)
    old = chats.build(ignore_fields=["image_path"])["release"]
    manifest, store = chats.cache(ignore_fields=[]).manifest, str(chats.store)
    if kind == "sample":
        exclude(store, [], list(manifest[manifest["row"] == 0]["sample_id"]), "Asked for")
        with pytest.raises(StoreError, match="1 excluded sample"):
            open_cache(store, "all", old)
    else:
        exclude(store, [str(chats.source / "1.png")], [], "Asked for")
    assert old in purge(store, apply=True).withdrawn
    assert holders(chats.store, [b"Who is 1?"]) == []
    assert (list(open_cache(store).manifest["row"]), audit(store).faults) == ([1], ())


def test_rows_with_other_options_or_pictures_stay(new_chats, tmp_path):
    stock = {"question": "Which is true?", "answer": "A"}
    rows = [stock | {"choices": [f"{n} is odd", f"{n} is even"]} for n in (1, 3)]
    chats = new_chats(tmp_path).write("a.jsonl", rows)
    chats.write("b.jsonl", [stock | {"image_path": f"{n}.png"} for n in (1, 2)])
    manifest = chats.cache().manifest
    exclude(str(chats.store), [], list(manifest[manifest["row"] == 0]["sample_id"]), "Asked for")
    for settings in ({}, {"ignore_fields": ["choices"]}):
        assert list(chats.cache(**settings).manifest["row"]) == [1, 1]
