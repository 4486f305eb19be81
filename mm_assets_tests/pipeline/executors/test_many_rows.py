import json
import random
import shutil

import psutil

from mm_assets import open_cache
from mm_assets.lineage.diff import diff
from mm_assets.pipeline import scanning
from mm_assets.pipeline.executors import pool
from mm_assets.pipeline.progress import Progress
from mm_assets.pipeline.text_samples import TextSamples
from mm_assets.sources import outline
from mm_assets.sources.containers import json_text
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.corpus import png


def test_processes_give_the_release_that_threads_give_and_count_every_row(tmp_path, monkeypatch):
    rows = [said(f"Question {n}?", "Yes." * (n % 7)) for n in range(60)]
    project = Chats(tmp_path).write("rows.jsonl", rows)
    (tmp_path / "exam.jsonl").write_text(json.dumps(said("Is it so?", "No.")))
    settings = {"partition_rows": 10, "eval_sets": [str(tmp_path / "exam.jsonl")]}
    expected = project.build(**settings)
    shutil.rmtree(project.store)
    before, children, counted, advance = psutil.Process().children(), set(), [], Progress.advance

    def watch(progress, count):
        children.update(set(psutil.Process().children()) - set(before))
        counted.append(count if "tokenized_rows" in (progress._task or ()) else 0)
        advance(progress, count)

    monkeypatch.setattr(Progress, "advance", watch)
    monkeypatch.setattr(pool, "ROWS_PER_PROCESS", 20)
    monkeypatch.setattr(pool, "core_count", lambda: 2)
    assert project.build(**settings)["release"] == expected["release"]
    assert sum(counted) == sum(bool(n % 7) for n in range(60))
    assert len(children) == 2  # Both stages have the same two.
    assert not any(child.is_running() for child in children)


def test_a_shard_that_processes_read_in_pieces_is_cut_as_in_one_pass(tmp_path, monkeypatch):
    project, draw = Chats(tmp_path), random.Random(0)
    odd = ["", " \r", "\ufeff", "{broken", json.dumps(said("<image>?", "So.", image="1.png"))]
    rows = [json.dumps(said(f"Café {n}?", "Yes.", n=n if n > 40 else None)) for n in range(96)]
    lines = [line for row in rows for line in (row, *draw.sample(odd, draw.random() < 0.3))]
    (project.source / "rows.jsonl").write_text("\n".join(lines))
    settings = {"partition_rows": 20, "max_reject_fraction": 1}
    expected = project.build(**settings)
    shutil.rmtree(project.store)
    monkeypatch.setattr(json_text, "_ROWS_OF_A_PIECE", 7)
    monkeypatch.setattr(scanning, "_FEWEST_ROWS", 0)
    monkeypatch.setattr(scanning, "_SMALLEST_SHARD", 0)
    monkeypatch.setattr(scanning, "LocalPool", lambda *a: pool.LocalPool(*a[:3], 10**6, a[4]))
    monkeypatch.setattr(pool, "core_count", lambda: 2)
    monkeypatch.delattr(outline, "surveys")  # Only the other processes can read it through.
    found = project.build(**settings)
    assert (found["release"], found["partitions"] > 2) == (expected["release"], True)


def test_a_release_is_the_same_byte_for_byte_if_each_row_is_rendered(tmp_path, monkeypatch):
    replies = ["Yes.", "Café, 1 < 2.", " Spaced\n", "<|im_end|>", "Long. " * 99]
    rows = [
        said(f"Is it {n}?", replies[n % 5], **({"é": [n / 7]} if n % 2 else {})) for n in range(20)
    ]
    project, made, make = Chats(tmp_path).write("rows.jsonl", rows), [], TextSamples.make
    monkeypatch.setattr(TextSamples, "make", lambda *given: made.append(make(*given)) or made[-1])
    fast = project.build(max_sequence_length=200)
    assert (sum(map(bool, made)), fast["rejected"]) == (6, 4)
    shutil.rmtree(project.store)
    monkeypatch.setattr(TextSamples, "make", lambda *_: None)
    assert project.build(max_sequence_length=200)["release"] == fast["release"]


def test_rows_that_are_shuffled_between_shards_keep_their_features(tmp_path):
    project, shuffle = Chats(tmp_path), random.Random(0).shuffle
    for number in range(4, 20):
        (project.source / f"{number}.png").write_bytes(png(number))
    # Pictures are shared between shards, and whole rows repeat.
    rows = [said(f"<image>{n % 30}?", "So.", image=f"{n % 30 % 20}.png") for n in range(42)]

    def build(rows):
        shuffle(rows)
        for shard in range(6):
            project.write(f"{shard}.jsonl", rows[shard::6])
        result, items = project.build(), open_cache(project.store)
        return result, {one["content_id"]: one["visual_codes_packed"].tolist() for one in items}

    (first, features), (second, again) = build(rows), build(rows[:-2] + rows[20:23])
    assert (first["images_encoded"], second["images_encoded"]) == (20, 0)
    assert again.items() <= features.items()
    found = diff(str(project.store), first["release"], second["release"])
    assert (len(found.added), len(found.removed), found.unchanged) == (3, 2, 40)
