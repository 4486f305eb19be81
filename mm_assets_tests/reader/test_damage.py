"""A flipped bit in any file that the reader reads changes nothing, or is an error that names it."""

import contextlib
import os
import random
import re
import shutil
import zlib
from functools import partial
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from torch.utils.data import DataLoader

from mm_assets import MMAssetsError, collate, collate_packed, open_cache
from mm_assets.errors import StoreError
from mm_assets.store.features import segment_files
from mm_assets.store.formats.tensors import HEADER_BYTES, parse_header
from mm_assets.store.references import feature_files
from mm_assets.store.releases import provenance_name, readable_current, release_name
from mm_assets.store.store import Store, references_name
from mm_assets_tests.kit.client import plain
from mm_assets_tests.kit.forging import compact
from mm_assets_tests.kit.loaders import drained
from mm_assets_tests.kit.stores import copy_of, file_of

FROZEN = Path(__file__).parents[1] / "frozen"
JOIN = partial(collate, pad_token_id=0)
READS = {
    "items": list,
    "direct": lambda cache: list(DataLoader(cache, 4, collate_fn=JOIN)),
    "packed": lambda cache: list(DataLoader(cache, 4, collate_fn=collate_packed)),
    "workers": lambda cache: drained(DataLoader(cache, 4, collate_fn=JOIN, num_workers=1)),
}


def flip(path, bit):
    """In place and with its times kept, as a disk's fault would be."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, bit // 8)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextlib.contextmanager
def flipped(path, bit):
    flip(path, bit)
    yield
    flip(path, bit)


def regions(path):
    """Ranges of bytes: a header's text and each tensor, so that small ones are hit too."""
    data = path.read_bytes()
    if path.suffix != ".safetensors":
        return [range(len(data))]
    extents = parse_header(data[:HEADER_BYTES])[1].values()
    tensors = [range(e.start, e.start + e.rows * e.row_type.size) for e in extents]
    return [*[range(len(data[:HEADER_BYTES].rstrip()))] * 3, *filter(None, tensors)]


def files_read(store):
    release = readable_current(Store(store))[0]
    names = ["store.json", "current", release_name(release.id), provenance_name(release.id)]
    names += [release.attachments.get("index", release.manifest).name]
    first = release.partitions[0]
    names += [file.name for file in first.files.values() if file.name.endswith(".safetensors")]
    for features in release.description.feature_sets.values():
        names += [file.name for file in feature_files(Store(store), first, features)]
        names += [references_name(first.files[features.entries])] if features.entries else []
    return names


def first_bit(path, output):
    extents = parse_header(path.read_bytes()[:HEADER_BYTES])[1]
    return 8 * extents.get(f"outputs.{output}", extents.get("input_ids")).start


@pytest.fixture(params=["new", "format-1/stores/qwen3_vl", "format-2/stores/scored"])
def store(request, tmp_path):
    new = request.param == "new"
    origin = request.getfixturevalue("taught_once").store if new else FROZEN / request.param
    return shutil.copytree(origin, tmp_path / "store")


def outcome(open_it, read, name):
    try:
        found = READS[read](open_it())
    except MMAssetsError as error:
        return "named" if name in str(error) else str(error)
    return plain([(b, c, c.extras) for b, c in found] if read != "items" else found)


@pytest.mark.parametrize("rounds", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_any_flipped_bit_is_harmless_or_named(store, rounds):
    draw, open_it = random.Random(rounds), partial(open_cache, store, "all")
    expected = {read: outcome(open_it, read, "") for read in ("items", "direct")}
    for name in files_read(store):
        named = 0
        for region in regions(store / name) * rounds:
            bit, read = 8 * draw.choice(region) + draw.randrange(8), draw.choice(list(expected))
            with flipped(store / name, bit):
                found = outcome(open_it, read, name)
            assert found in ("named", expected[read]), (name, bit, read)
            named += found == "named"
        assert named or not name.endswith(".safetensors"), name


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("output", ["codes", "deepstack_1", "teacher_logprobs", "tokens"])
def test_damage_after_a_first_reading_is_found_on_every_path(taught, output, read):
    cache, name = open_cache(taught.store, "all"), file_of(taught, output).name
    list(cache)
    message = re.escape(f"{taught.store / name} is damaged") + '.*"mm-assets build"'
    kept, bit = (
        list(map(cache.__getitem__, range(len(cache)))),
        first_bit(taught.store / name, output),
    )
    with flipped(taught.store / name, bit):
        with pytest.raises(StoreError, match=message):
            READS[read](cache)
        with pytest.raises(StoreError, match=message):
            list(map(dict, kept))


def test_damage_to_an_open_index_never_gives_a_sample_of_another_split(built, tmp_path):
    store = copy_of(built, tmp_path).store
    name = readable_current(Store(store))[0].attachments["index"].name
    trained, draw, named = plain(list(open_cache(store, "train"))), random.Random(0), 0
    for region in regions(store / name)[3:] * 12:
        cache = open_cache(store, "train")
        assert len(cache) == len(trained)
        with flipped(store / name, 8 * draw.choice(region) + draw.randrange(8)):
            found = outcome(lambda cache=cache: cache, "items", name)
        named += found == "named"
        assert found == "named" or all(item in trained for item in found)
    assert named


def test_a_build_repairs_what_a_reader_found_and_the_same_cache_reads_on(taught, teaching):
    cache, path = open_cache(taught.store, "all"), taught.store / file_of(taught, "tokens").name
    expected = plain(list(cache))
    flip(path, 8 * HEADER_BYTES)
    with pytest.raises(StoreError, match=path.name):
        cache[0]
    taught.build(**teaching)
    assert plain(list(cache)) == expected


def test_a_bucket_s_reader_mends_its_copy_fetches_little_and_follows_a_move(
    built, s3_server, s3_url, tmp_path
):
    s3_server.files().put(f"{built.store}/", s3_url, recursive=True)
    cache, file = open_cache(s3_url, "all", local_copy=tmp_path), file_of(built, "codes")
    expected = plain(list(cache))
    flip(path := tmp_path / f"{file.sha256}.copy", first_bit(path, "codes"))
    with pytest.raises(StoreError, match=f"{file.name}.*local copy"):
        list(cache)
    assert plain(list(cache)) == expected

    unread = open_cache(s3_url, "all", local_copy=tmp_path / "one")
    assert plain(unread[0]) == expected[0]
    fetched = {path.stem for path in (tmp_path / "one").glob("*.copy")}
    assert fetched & {one.sha256 for one in segment_files(Store(s3_url), "encoded_cache")} == {
        file.sha256
    }
    compact(s3_url)
    assert plain(list(unread)) == expected


def test_a_samples_checksum_is_zlibs_over_its_tensors(built):
    stored = load_file(built.store / file_of(built, "tokens").name)
    tokens, images, text, _ = stored["starts"][1]
    parts = [stored["shared"]]
    parts += [stored[name][:tokens] for name in ("input_ids", "labels", "generated_mask")]
    parts += [stored["grids"][:images], stored["records"][:text]]
    parts += [stored["entries"][:images]]
    assert stored["checksums"][0] == zlib.crc32(b"".join(part.tobytes() for part in parts))
