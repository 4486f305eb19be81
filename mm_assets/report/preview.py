"""A partition's first sample and its rejects, as the pages that Dagster links to."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.report.gallery import read_card
from mm_assets.report.pictures import Shown
from mm_assets.report.rendering import render
from mm_assets.report.subject import Subject
from mm_assets.store.formats.tables import read_table
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import preview_folder
from mm_assets.store.store import Store

_SHOWN, _THUMBNAIL = Shown(media=4, frames=4), (128, 128)


def write_pages(inputs: Inputs, partition: PartitionState) -> None:
    """Those that are not there yet, or that a purge has cleared."""
    for stage in partition.receipts.keys() & {"validated_rows", "tokenized_rows"}:
        if partition.receipts[stage].summary["rejected"]:
            write_rejects(inputs.store, partition.receipts[stage])
    if receipt := partition.receipts.get("tokenized_rows"):
        page = inputs.store.files.local_folder / preview_folder(receipt.spec.key) / "index.html"
        if not page.exists():
            contracts = {"tokenizer": inputs.contract("tokenizer")}
            _write_preview(Subject(inputs, [partition], contracts, None), partition, page)


def _write_preview(subject: Subject, partition: PartitionState, page: Path) -> None:
    """Its thumbnails are files, since Dagster shows them too."""

    def thumbnail(picture: Image.Image, number: int, _: int) -> str:
        picture.thumbnail(_THUMBNAIL)
        picture.save(page.with_name(name := f"{number}.jpg"), quality=70)
        return name

    tokens, hidden = subject.tokens(partition), subject.excluded(partition)
    for index, record in enumerate(map(tokens.record, range(len(tokens)))):
        if record["row"] not in hidden:
            # With the source out of reach there is no page, so that a later build tries again.
            for row in subject.rows(partition, [record["row"]]).values():
                page.parent.mkdir(parents=True, exist_ok=True)
                card = read_card(tokens, index, None, row, _SHOWN, thumbnail)
                _write(subject.store, page, "preview.html", record=record, card=card)
            return


def write_rejects(store: Store, receipt: Receipt) -> str:
    """Returns the page's name."""
    name = f"{preview_folder(receipt.spec.key)}/rejects.html"
    if not (page := store.files.local_folder / name).exists():
        page.parent.mkdir(parents=True, exist_ok=True)
        _write(store, page, "preview_rejects.html", rows=rejects_of(store, receipt).to_pylist())
    return name


def rejects_of(store: Store, receipt: Receipt) -> pa.Table:
    (file,) = (file for name, file in receipt.outputs.items() if name.endswith("_rejects"))
    return read_table(store, file)


def _write(store: Store, page: Path, template: str, **values: Any) -> None:
    with store.temporary() as draft:
        draft.write_bytes(render(template, **values))
        draft.replace(page)
