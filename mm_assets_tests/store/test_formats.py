import json
import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import RootModel
from safetensors import safe_open

from mm_assets import open_cache
from mm_assets.errors import StoreError
from mm_assets.io.digests import Memo, digest_bytes, digest_json
from mm_assets.lineage.audit import audit
from mm_assets.pipeline.steps import order
from mm_assets.store import releases
from mm_assets.store.formats import tables
from mm_assets.store.records import Damaged, FileRef, seal, unseal
from mm_assets.store.store import Store


@given(st.text('az "\\\n\x7fé字😀'), st.integers(0), st.integers(1, 255))
def test_a_record_with_any_byte_changed_is_refused(name, position, mask):
    record = FileRef(name=name, sha256="0" * 64, size=1)
    data = bytearray(seal(record))
    assert unseal(FileRef, bytes(data), "record") == record
    data[position % len(data)] ^= mask
    with pytest.raises(Damaged):
        unseal(FileRef, bytes(data), "record")


def test_the_safetensors_library_reads_every_tensor_file(built_once):
    paths = sorted(built_once.store.glob("data/*/*.safetensors"))
    tensors = [safe_open(path, "np") for path in paths]
    read = [{name: file.get_tensor(name) for name in file.keys()} for file in tensors]  # noqa: SIM118
    ids = np.concatenate([part["input_ids"] for part in read if "input_ids" in part])
    cache = open_cache(built_once.store, "all")
    assert len(ids) == cache.lengths.sum()
    codes = np.concatenate([part["outputs.codes"] for part in read if "outputs.codes" in part])
    rows = np.concatenate([item["visual_codes_packed"] for item in cache])
    assert sorted(codes.tolist()) == sorted(rows.tolist())


def test_a_rewrite_that_keeps_size_and_modification_time_is_noticed(tmp_path):
    memo, path = Memo(tmp_path / "memo"), tmp_path / "file"
    for content in (b"one", b"two"):
        path.write_bytes(content)
        os.utime(path, (1, 1))
        assert memo.file_digest(path) == digest_bytes(content)


def test_a_store_in_a_newer_format_is_refused_and_left_alone(built):
    marker = built.store / "store.json"
    marker.write_text(json.dumps({"format": 4}))
    for use in (built.build, lambda: open_cache(built.store)):
        with pytest.raises(StoreError, match=r"format 4.*Upgrade mm-assets"):
            use()
    assert json.loads(marker.read_text()) == {"format": 4}


def test_a_release_is_audited_by_its_own_description_and_not_by_todays_code(built, monkeypatch):
    newer = replace(order.STAGES["graph_overlay"], name="new_stage")
    monkeypatch.setitem(order.STAGES, newer.name, newer)
    monkeypatch.setitem(tables.TABLES, "samples", tables.SAMPLES.append(pa.field("new", pa.int8())))
    assert audit(str(built.store), drift=False).faults == ()

    # The other way round: a release with a field and a file that today's builds never write.
    store = Store(built.store)
    release, provenance = releases.readable_current(store)
    body = {**release.model_dump(mode="json"), "pins": ["paper"]}
    body["attachments"] |= {"exclusions": body["rejects"]}
    later = digest_json(body)[:16]
    (built.store / releases.release_name(later)).write_bytes(seal(RootModel[dict](body)))
    provenance = provenance.model_copy(update={"release": later})
    (built.store / releases.provenance_name(later)).write_bytes(seal(provenance))
    assert audit(str(built.store), later, drift=False).faults == ()
    assert len(open_cache(built.store, release=later)) == 6


@pytest.mark.parametrize(("schema", "size"), [(tables.REJECTS, 256), (tables.SAMPLES, 2048)])
def test_row_groups_keep_their_size_so_that_a_repair_gives_the_same_bytes(tmp_path, schema, size):
    with tables.TableWriter(Store(tmp_path), "stage", schema) as writer:
        for number in range(size + 1):
            writer.add({"row": number})
        saved = pq.read_metadata(tmp_path / writer.keep().name)
    assert [saved.row_group(n).num_rows for n in range(saved.num_row_groups)] == [size, 1]
