"""A shard's first sample as Markdown, with thumbnails."""

import base64
import io
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from mm_assets.pipeline.inputs import Chain, Inputs
from mm_assets.pipeline.steps.encoded_cache import checked
from mm_assets.sources.rows import Row
from mm_assets.store.formats.tokens import Tokens
from mm_assets.store.receipts import Receipt
from mm_assets.store.store import Store

_TURNS = 6
_EVENTS_A_TURN = 7
_CHARACTERS = 500
_LINE = 90
_THUMBNAIL = (128, 128)
_MOST_PIXELS = 2**24
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def remembered_preview(store: Store, receipt: Receipt) -> str | None:
    return store.files.memo.get(_key(receipt))


def prepare_preview(inputs: Inputs, chain: Chain) -> None:
    """Reads one row of the source, once for each receipt of `tokenized_rows`."""
    receipt = chain.receipts["tokenized_rows"]
    if receipt.summary["accepted"]:
        inputs.store.files.memo.remember(_key(receipt), lambda: "\n\n".join(_blocks(inputs, chain)))


def _key(receipt: Receipt) -> list[str]:
    return ["preview", receipt.work.key]


def _blocks(inputs: Inputs, chain: Chain) -> Iterator[str]:
    tokens = Tokens(
        inputs.store.files.fetch(chain.file("tokens")), inputs.contract("tokenizer").identity
    )
    record = tokens.record(0)
    (row,) = inputs.source.rows(chain.facts, chain.overlay, [record["row"]], all_pictures=False)
    length = tokens.spans(0)[0].stop
    yield f"Sample `{record['sample_id']}`: row {record['row']}, {length:,} tokens"
    for message in record["messages"][:_TURNS]:
        events = message["content"]
        yield f"**{message['role'].title()}**"
        cut = len(events) - _EVENTS_A_TURN
        for event in [*events[: _EVENTS_A_TURN - 1], None, events[-1]] if cut > 0 else events:
            if event is None:
                yield f"*{cut} more texts and pictures*"
            elif event["type"] == "image":
                yield _thumbnail(row, record["preprocessing"], event["index"])
            elif event["text"].strip():
                yield _fenced(event["text"].strip())


def _fenced(text: str) -> str:
    """A code block, since links are found even in escaped text. The row cannot close the fence."""
    short = _CONTROLS.sub(" ", text[:_CHARACTERS]) + ("…" if len(text) > _CHARACTERS else "")
    lines = "\n".join(textwrap.fill(line, _LINE) for line in short.splitlines())
    fence = "`" * (3 + max(map(len, re.findall("`+", lines)), default=0))
    return f"{fence}text\n{lines}\n{fence}"


def _thumbnail(row: Row, preprocessing: Mapping[str, Any], index: int) -> str:
    from mm_assets.sources.pictures.decoding import decode_image, header_size

    image = preprocessing["images"][index]
    data = row.image_bytes(image["key"]) or b""
    width, height = header_size(data)
    if width * height > _MOST_PIXELS:
        return f"*A picture of {width:,} x {height:,} pixels*"
    picture = decode_image(checked(data, image["sha256"], image["key"]), preprocessing["decode"])
    picture.thumbnail(_THUMBNAIL)
    saved = io.BytesIO()
    picture.save(saved, "JPEG", quality=70)
    encoded = base64.b64encode(saved.getvalue()).decode()
    return f"![picture {index + 1}](data:image/jpeg;base64,{encoded})"
