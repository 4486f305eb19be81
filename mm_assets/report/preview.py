"""A partition's first sample and its rejects, as a page with thumbnails beside it."""

import json
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

import pyarrow as pa

from mm_assets.errors import CHANGED, SourceError
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.report.wording import clipped
from mm_assets.sources.pictures.decoding import decode_image, header_size
from mm_assets.sources.rows import Row
from mm_assets.store.excluded import remembered_rows
from mm_assets.store.formats.tables import read_table
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.receipts import Receipt
from mm_assets.store.releases import preview_folder
from mm_assets.store.store import Store
from mm_assets.wording import plain

_TURNS, _PARTS, _CHARACTERS = 6, 7, 500
_THUMBNAIL = (128, 128)
_MOST_PIXELS = 2**24
HEAD = (
    '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src 'self'; """
    """style-src 'unsafe-inline'"><style>:root { color-scheme: light dark; font: 14px/1.5 """
    "sans-serif } pre { white-space: pre-wrap } td, th { padding: 2px 8px; text-align: left }"
    "</style>"
)


def write_pages(inputs: Inputs, partition: PartitionState) -> None:
    """Those that are not there yet, or that a purge has cleared."""
    for stage in partition.receipts.keys() & {"validated_rows", "tokenized_rows"}:
        if partition.receipts[stage].summary["rejected"]:
            write_rejects(inputs.store, partition.receipts[stage])
    if "tokenized_rows" in partition.receipts:
        _write_preview(inputs, partition)


def _write_preview(inputs: Inputs, partition: PartitionState) -> None:
    """Reads one row of the source, once for each receipt of `tokenized_rows`."""
    store, receipt = inputs.store, partition.receipts["tokenized_rows"]
    folder = store.files.local_folder / preview_folder(receipt.spec.key)
    if (folder / "index.html").exists():
        return
    tokens = Tokens(
        store.files.fetch(partition.file("tokens")), inputs.contract("tokenizer").identity
    )
    hidden = remembered_rows(store, partition.file("rows"), inputs.exclusions)
    records = map(tokens.record, range(len(tokens)))
    if (record := next((one for one in records if one["row"] not in hidden), None)) is None:
        return
    (row,) = inputs.source.rows(
        partition.facts, partition.overlay, [record["row"]], all_pictures=False
    )
    with store.temporary() as draft:
        draft.mkdir()
        (draft / "index.html").write_text(HEAD + "\n".join(_blocks(record, row, draft)), "utf-8")
        pictures = [one["sha256"] for one in record["preprocessing"]["images"]]
        shown = {"sample_id": record["sample_id"], "row": record["row"], "pictures": pictures}
        (draft / "shows.json").write_text(json.dumps(shown))
        folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "index.html"):
            file.replace(folder / file.name)


def write_rejects(store: Store, receipt: Receipt) -> str:
    """Returns the page's name."""
    name = f"{preview_folder(receipt.spec.key)}/rejects.html"
    if not (path := store.files.local_folder / name).exists():
        rejects = rejects_of(store, receipt)
        rows = [rejects.column_names, *(row.values() for row in rejects.to_pylist())]
        cells = ("".join(f"<td>{escape(plain(cell))}" for cell in row) for row in rows)
        path.parent.mkdir(parents=True, exist_ok=True)
        table = "\n<tr>".join(cells)
        path.write_text(f"{HEAD}<title>Rejected rows</title><table><tr>{table}</table>", "utf-8")
    return name


def rejects_of(store: Store, receipt: Receipt) -> pa.Table:
    (file,) = (file for name, file in receipt.outputs.items() if name.endswith("_rejects"))
    return read_table(store, file)


def _blocks(record: Mapping[str, Any], row: Row, folder: Path) -> Iterator[str]:
    yield f"<title>Sample {record['sample_id']}</title>"
    yield f"<h1>Sample {record['sample_id']}, row {record['row']}</h1>"
    for message in record["messages"][:_TURNS]:
        parts, cut = message["content"], len(message["content"]) - _PARTS
        yield f"<h2>{message['role'].title()}</h2>"
        for part in [*parts[: _PARTS - 1], None, parts[-1]] if cut > 0 else parts:
            if part is None:
                yield f"<p><i>{cut} more texts and pictures</i></p>"
            elif part["type"] == "image":
                yield _thumbnail(row, record["preprocessing"], part["index"], folder)
            elif part["text"].strip():
                yield f"<pre>{escape(plain(clipped(part['text'].strip(), _CHARACTERS)))}</pre>"


def _thumbnail(row: Row, preprocessing: Mapping[str, Any], index: int, folder: Path) -> str:
    image = preprocessing["images"][index]
    if (data := row.recorded_bytes(image["key"], image["sha256"])) is None:
        raise SourceError(f"Its picture {image['key']} {CHANGED}.")
    width, height = header_size(data)
    if width * height > _MOST_PIXELS:
        return f"<p><i>A picture of {width:,} x {height:,} pixels</i></p>"
    picture = decode_image(data, preprocessing["decode"])
    picture.thumbnail(_THUMBNAIL)
    picture.save(folder / f"{index}.jpg", quality=70)
    return f'<img src="{index}.jpg" alt="picture {index + 1}">'
