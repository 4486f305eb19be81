"""How well, and how fast, near-copies are found.

python -m benchmarks.overlap --source DIR    # of Parquet shards with embedded pictures
"""

import argparse
import io
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets.sources.pictures.sketches import pixels_digest, sketch_of, thumbnail_of

COPIES = {
    "JPEG 75": (1, Image.Resampling.BICUBIC, "JPEG", 75),
    "WebP 60": (1, Image.Resampling.BICUBIC, "WEBP", 60),
    "half, JPEG 85": (0.5, Image.Resampling.LANCZOS, "JPEG", 85),
    "three quarters, bilinear": (0.75, Image.Resampling.BILINEAR, "PNG", None),
    "half as large again": (1.5, Image.Resampling.BICUBIC, "JPEG", 90),
}


def pictures(folders: Sequence[Path]) -> Iterator[Image.Image]:
    for file in sorted(file for folder in folders for file in folder.rglob("*.parquet")):
        for row in pq.read_table(file).to_pylist():
            cells = (cell for cell in row.values() if isinstance(cell, dict) and cell.get("bytes"))
            yield from (decode_image(cell["bytes"], "visual") for cell in cells)


def match_rates(folders: Sequence[Path]) -> Counter[str]:
    """A match is false if it is of two pictures of the source whose pixels differ at all."""
    small, copies = {}, {}
    for picture in pictures(folders):
        if (name := pixels_digest(picture)) not in small:
            small[name] = thumbnail_of(picture)
            for kind, (scale, resampling, form, quality) in COPIES.items():
                size = tuple(max(1, round(side * scale)) for side in picture.size)
                saved, fast = io.BytesIO(), {"compress_level": 1, "method": 0}
                picture.resize(size, resampling).save(saved, form, quality=quality, **fast)
                copies[f"{name} {kind}"] = thumbnail_of(decode_image(saved.getvalue(), "visual"))
    originals, others = ({n: sketch_of(t) for n, t in some.items()} for some in (small, copies))
    index = PictureIndex(originals, lambda _: small)

    def all_copies(name: str, sketch: str, thumbnail: np.ndarray) -> list[str]:
        return index.firsts({name: sketch}, lambda _: {name: thumbnail}).get(name, [])

    found = {name: all_copies(name, others[name], copies[name]) for name in copies}
    missed = [name[65:] for name in copies if name[:64] not in found.get(name, ())]
    rates = Counter(f"missed: {kind}" for kind in missed)
    rates.update(pictures=len(small), copies=len(copies), found=len(copies) - len(missed))
    twins = (all_copies(name, originals[name], small[name]) for name in small)
    rates["falsely matched"] = sum(len(some) > 1 for some in twins)
    strays = ({*some} - {name[:64]} for name, some in found.items())
    rates["copies matched to another picture too"] = sum(map(bool, strays))
    return rates


def search_seconds(indexed: int, asked: int) -> tuple[float, float]:
    """Of the index, and of comparing every pair of hashes, timed on a hundredth of the queries."""
    import faiss

    random = np.random.default_rng(0)

    def drawn(count: int, name: str) -> dict[str, str]:
        rows = random.integers(0, 256, (count, 264), dtype=np.uint8)
        return {f"{name}{number}": row.tobytes().hex() for number, row in enumerate(rows)}

    known, seconds = drawn(indexed, "a"), 0.0
    started = time.perf_counter()
    index = PictureIndex(known, dict.fromkeys)
    seconds += time.perf_counter() - started
    for _ in range(100):
        some = drawn(asked // 100, "b")
        started = time.perf_counter()
        index.nearest(some, dict.fromkeys)
        seconds += time.perf_counter() - started
    flat = faiss.IndexBinaryFlat(64)
    flat.add(random.integers(0, 256, (indexed, 8), dtype=np.uint8))
    started = time.perf_counter()
    flat.range_search(random.integers(0, 256, (asked // 100, 8), dtype=np.uint8), 9)
    return seconds, 100 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description="How well near-copies are found.")
    parser.add_argument("--source", type=Path, action="append", required=True)
    print(dict(match_rates(parser.parse_args().source)))
    ours, pairs = search_seconds(100_000, 1_000_000)
    print(f"A million against 100,000: {ours:.0f} s; all pairs of hashes alone: {pairs:.0f} s")


if __name__ == "__main__":
    main()
