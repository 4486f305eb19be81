"""Small pictures, ordinary and Zebra-CoT rows, and shards in every container."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

QUESTION, TRACE, ANSWER = "Question", "Text Reasoning Trace", "Final Answer"
GRAPH = "Scientific Reasoning - Graph Algorithms"
IMAGE_CELL = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_CHAT = {
    "messages": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())])),
    "images": pa.list_(IMAGE_CELL),
}


def reference(key):
    return f"<image_start>[{key}]<image_end>"


def saved(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def png(seed=0, size=(64, 64)):
    """Blocks of colour. The same seed and (width, height) give the same bytes."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return saved(Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST))


def make_row(seed=0, *, pictures=2, size=(64, 64), question=None, answer=None):
    """An ordinary chat row whose text and pictures no other seed has.

    `pictures` is a number of them, or a list of their bytes.
    """
    if isinstance(pictures, int):
        pictures = [png([seed, number, 0], size) for number in range(pictures)]
    asked = f"What is in figure {seed}?" if question is None else question
    return {
        "messages": [
            {"role": "user", "content": "<image>" * len(pictures) + asked},
            {"role": "assistant", "content": f"Shape {seed}." if answer is None else answer},
        ],
        "images": [{"bytes": data, "path": None} for data in pictures],
    }


def edited(row, *, question=None, answer=None, last_picture=None):
    """A row of `make_row` with another part."""
    asked, answered = (message["content"] for message in row["messages"])
    pictures = [cell["bytes"] for cell in row["images"]]
    return make_row(
        pictures=[*pictures[:-1], last_picture] if last_picture else pictures,
        question=question or asked.replace("<image>", ""),
        answer=answer or answered,
    )


def zebra_row(
    seed=0, *, problem=1, reasoning=1, size=(64, 64), question=None, trace=None, answer=None
):
    """A Zebra-CoT row whose text and pictures no other seed has.

    `problem` and `reasoning` are each a number of pictures, or a list of their bytes.
    """

    def cells(prefix, pictures, offset):
        if isinstance(pictures, int):
            pictures = [png([seed, offset, number], size) for number in range(pictures)]
        return {
            f"{prefix}_image_{number}": {"bytes": data, "path": None}
            for number, data in enumerate(pictures, 1)
        }

    shown, drawn = cells("problem", problem, 0), cells("reasoning", reasoning, 1)
    asked = " ".join([f"What is in figure {seed}?", *map(reference, shown)])
    steps = "".join(f"THOUGHT {n}: Draw it.\n{reference(key)}\n" for n, key in enumerate(drawn))
    return {
        QUESTION: asked if question is None else question,
        TRACE: f"{steps}THOUGHT {len(drawn)}: Done." if trace is None else trace,
        ANSWER: f"Shape {seed}." if answer is None else answer,
        **shown,
        **drawn,
    }


def write_shard(path, rows, row_group_size=None):
    """Writes every column that any row has; a row that lacks one gets a null."""
    first = _CHAT if all("messages" in row for row in rows) else [QUESTION, TRACE, ANSWER]
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    columns = {}
    for name in names:
        values = [row.get(name) for row in rows]
        if first is _CHAT and name in _CHAT:
            columns[name] = pa.array(values, _CHAT[name])
        elif any(isinstance(value, dict) for value in values):
            columns[name] = pa.array(values, IMAGE_CELL)
        elif all(value is None for value in values):
            columns[name] = pa.array(values, IMAGE_CELL if "_image_" in name else pa.string())
        else:
            columns[name] = pa.array(values)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return Path(path)


def write_graph_shard(source, overlay, rows, name="train-00000-of-00001.parquet"):
    """A Graph shard that stops at `reasoning_image_9`, and the overlay file that has all 19."""
    late = dict.fromkeys(f"reasoning_image_{number}" for number in range(10, 20))
    write_shard(Path(overlay, "data", name), [late | row for row in rows], row_group_size=3)
    early = [{key: value for key, value in row.items() if key not in late} for row in rows]
    return write_shard(Path(source, GRAPH, name), early, row_group_size=2)


def write_lines(path, rows):
    """Zebra-CoT rows as JSON Lines, with their pictures as files in `images/` beside it."""
    path = Path(path)
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    lines = []
    for number, row in enumerate(rows):
        line = dict(row)
        for key, cell in row.items():
            if isinstance(cell, dict):
                line[key] = f"images/{path.stem}-{number}-{key}.png"
                (path.parent / line[key]).write_bytes(cell["bytes"])
        lines.append(json.dumps(line) + "\n")
    path.write_text("".join(lines))
    return path


def questions(count):
    return [{"question": f"Question {n}?", "answer": f"Answer {n}."} for n in range(count)]


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def write_rows(path, rows):
    """Any rows, in the container that the suffix names. `.arrow` is a stream, as in `datasets`."""
    path = Path(path)
    kind, buffer = path.name.removesuffix(".gz").rpartition(".")[2], io.BytesIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    if kind in ("parquet", "arrow", "feather"):
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
        if kind == "parquet":
            pq.write_table(table, buffer, row_group_size=7)
        else:
            new = pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file
            with new(buffer, table.schema) as writer:
                writer.write_table(table, max_chunksize=7)
    elif kind in ("csv", "tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, names, dialect="excel" if kind == "csv" else "excel-tab")
        writer.writeheader()
        for row in rows:
            lists = {n: json.dumps(v) for n, v in row.items() if isinstance(v, list | dict)}
            writer.writerow(row | lists)
        buffer.write(text.getvalue().encode())
    elif kind == "tar":
        buffer.write(tar_of({f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows)}))
    elif kind == "json":
        buffer.write(json.dumps(rows, indent=1, ensure_ascii=False).encode())
    else:
        buffer.write("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows).encode())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        gzip.compress(buffer.getvalue()) if path.suffix == ".gz" else buffer.getvalue()
    )
    return path
