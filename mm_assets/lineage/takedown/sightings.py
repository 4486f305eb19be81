"""Where a picture, or a near-copy of it, is or has been."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc

from mm_assets.errors import MMAssetsError, RowRejected, SettingsError
from mm_assets.lineage.catalog import newest_first
from mm_assets.lineage.takedown.exclude import read_picture
from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.pipeline.matching.stored import looks_in, pictures_in, thumbnails_in
from mm_assets.pipeline.recorded import RecordedInputs, recorded_chains
from mm_assets.sources.identity import sample_id
from mm_assets.sources.pictures import looks
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.store.contents import Contents
from mm_assets.store.exclusions import Exclusion, Exclusions
from mm_assets.store.formats.tables import read_table
from mm_assets.store.store import Store
from mm_assets.store.withdrawals import read_withdrawals


@dataclass(frozen=True)
class Sighting:
    sample_id: str
    shard: str
    row: int
    sha256: str
    match: str
    """`same file`, `same pixels`, `near-copy` or `purged`."""
    releases: dict[str, str]
    """In each, the sample's split, or why it is not listed."""


@dataclass(frozen=True)
class Sightings:
    sha256: str
    exclusion: Exclusion | None
    samples: list[Sighting]
    withdrawn: list[str]
    """The releases that were purged because they held it."""
    unsearched: list[str]
    """The shards in which near-copies could not be looked for."""


def find_picture(location: str, named: str) -> Sightings:
    store, (digest, data) = Store.existing(location), read_picture(named)
    whole = [
        Contents(store, one.id) for one in newest_first(store) if one.release and one.provenance
    ]
    parts = [(contents, RecordedInputs(contents), recorded_chains(contents)) for contents in whole]
    # The newest release that has a table is the likeliest to have its source in place.
    homes = {
        c.file("rows").sha256: (inputs, c) for _, inputs, chains in parts[::-1] for c in chains
    }
    pixels, index = (
        _from_file(named, data) if data is not None else _from_store(homes.values(), digest)
    )
    excluded = Exclusions(store).by_digest()
    exclusion = excluded.get(digest) or excluded.get(pixels or "")
    matches, unsearched = {}, []
    for key, (inputs, chain) in homes.items():
        pictures = pictures_in(store, chain.file("rows"))
        near: Collection[str] = [pixels] if pixels else []
        try:
            if index:
                near = index.copies(
                    looks_in(pictures), partial(thumbnails_in, inputs, chain, pictures)
                )
        except MMAssetsError:
            unsearched.append(chain.shard.path)
        if pictures.num_rows and (index is None or pictures["looks"].null_count):
            unsearched.append(chain.shard.path)
        wanted = pc.field("pixels").isin([digest, *near]) | (pc.field("sha256") == digest)
        matches[key] = pictures.filter(wanted).to_pylist()
    found: dict[tuple[str, str], Sighting] = {}
    for contents, _, chains in parts:
        for chain in chains:
            seen = [
                (
                    one["row"],
                    one["sha256"],
                    "same file"
                    if one["sha256"] == digest
                    else "same pixels"
                    if one["pixels"] == pixels
                    else "near-copy",
                )
                for one in matches[chain.file("rows").sha256]
            ]
            if exclusion and (file := dict(chain.files()).get("purged")):
                purged = read_table(store, file).filter(pc.field("detail") == exclusion.digest)
                seen += [(row, exclusion.digest, "purged") for row in purged["row"].to_pylist()]
            for row, sha256, match in seen:
                id_ = sample_id(chain.shard.config, chain.shard.path, row)
                new = Sighting(id_, chain.shard.path, row, sha256, match, {})
                found.setdefault((id_, sha256), new).releases[contents.release.id] = "rejected"
        _fill_in_states(contents, found.values())
    withdrawn = [
        w.release for w in read_withdrawals(store) if exclusion and exclusion.digest in w.exclusions
    ]
    return Sightings(
        digest, exclusion, list(found.values()), withdrawn, list(dict.fromkeys(unsearched))
    )


def _fill_in_states(contents: Contents, sightings: Collection[Sighting]) -> None:
    own = [one for one in sightings if contents.release.id in one.releases]
    states: dict[str, str] = {}
    tables = (
        (
            contents.manifest(["sample_id", "split"]),
            contents.left_out().select(["sample_id", "reason"]),
        )
        if own
        else ()
    )
    for table in tables:
        listed = table.filter(pc.field("sample_id").isin([one.sample_id for one in own]))
        states.update(zip(*listed.to_pydict().values(), strict=True))
    for one in own:
        one.releases[contents.release.id] = states.get(one.sample_id, "rejected")


def _from_file(name: str, data: bytes) -> tuple[str, PictureIndex]:
    try:
        image = decode_image(data, "visual")
    except RowRejected as rejected:
        raise SettingsError(f"{name} is no picture that can be read: {rejected.detail}.") from None
    return _indexed(looks.pixels_digest(image), looks.thumbnail_of(image))


def _from_store(
    homes: Collection[tuple[Inputs, Chain]], digest: str
) -> tuple[str | None, PictureIndex | None]:
    pixels = None
    for inputs, chain in homes:
        own = pictures_in(inputs.store, chain.file("rows")).filter(pc.field("sha256") == digest)
        if own.num_rows:
            pixels = own["pixels"][0].as_py()
            with suppress(MMAssetsError):
                return _indexed(pixels, thumbnails_in(inputs, chain, own, [pixels])[pixels])
    return pixels, None


def _indexed(pixels: str, thumbnail: np.ndarray) -> tuple[str, PictureIndex]:
    return pixels, PictureIndex({pixels: looks.looks_of(thumbnail)}, lambda _: {pixels: thumbnail})
