"""Frames of one scene cost few comparisons, and give what comparing every pair gives."""

import faiss
import numpy as np
import pytest
from PIL import Image
from scipy.sparse.csgraph import connected_components

from benchmarks.frames import WAYS, frame, write_frames
from mm_assets.pipeline import inputs
from mm_assets.pipeline.matching.pictures import PictureIndex
from mm_assets.sources.pictures import sketches
from mm_assets.sources.pictures.sketches import copy_gap, sketch_of, thumbnail_of
from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.pages import Page


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or real(*given))
    return calls


@pytest.mark.parametrize("way", WAYS)
def test_a_frame_is_compared_about_once_in_however_many_partitions(tmp_path, monkeypatch, way):
    compared, chats = counting(monkeypatch, sketches, "copy_gap"), Chats(tmp_path)
    result = chats.build(**write_frames(chats, 100, way), partition_rows=40)
    assert Page(chats).report.leaks == (5 if way == "named" else 0)
    assert result["left_out"] == ({"eval_overlap": 95} if way == "eval_sets" else {})
    # There are 475 pairs of a frame in train and one that is held out.
    assert 5 <= len(compared) <= {"named": 5, "eval_sets": 190, "drawn": 200}[way]


def asking(thumbnails):
    return {name: sketch_of(one) for name, one in thumbnails.items()}, lambda _: thumbnails


@pytest.mark.parametrize("search", ["nearest", "firsts", "links"])
def test_frames_in_which_something_moves_are_told_apart_unread(monkeypatch, search):
    small = {str(n): thumbnail_of(frame(n, moving=True)) for n in range(60)}
    ours = {name: small.pop(name) for name in list(small)[::3]}
    compared = counting(monkeypatch, sketches, "copy_gap")
    assert getattr(PictureIndex(*asking(ours)), search)(*asking(small)) == {}
    assert not compared


def test_naming_a_copy_costs_no_more_when_there_are_more(monkeypatch):
    small, work = {str(n): thumbnail_of(frame(0)) for n in range(201)}, []
    asked, measured = (
        asking({"0": small.pop("0")}),
        counting(monkeypatch, faiss, "pairwise_distances"),
    )
    for count in (100, 200):
        measured.clear()
        assert PictureIndex(*asking(dict(list(small.items())[:count]))).nearest(*asked)
        work.append(len(measured))
    assert work[0] == work[1] > 0


def variants(random, count):
    """Of one scene: brighter or darker, which makes chains and ties, and some with a spot."""
    scene = np.random.default_rng(0).integers(80, 170, (6, 6, 3), dtype=np.uint8)
    for _ in range(count):
        pixels = np.asarray(Image.fromarray(scene).resize((64, 64))) + random.choice(5) * 9
        pixels = pixels + random.integers(0, random.choice([1, 3]), (64, 64, 1))
        pixels[random.choice(3) * 9, 9] += random.choice([[0, 0, 0], [30, 30, 30], [30, -15, 0]])
        yield pixels.astype(np.uint8)


@pytest.mark.parametrize("seed", range(6))
def test_each_search_agrees_with_comparing_every_pair(seed):
    small = {f"{n:02}": one for n, one in enumerate(variants(np.random.default_rng(seed), 30))}
    names = list(small)
    ours, theirs = ({name: small[name] for name in some} for some in (names[:12], names[:8:-1]))
    gaps = {(a, b): copy_gap(small[a], small[b]) for a in small for b in ours}
    pairs = {pair: round(gap, 3) for pair, gap in gaps.items() if gap is not None}
    assert 30 < len(pairs) < 300
    index = PictureIndex(*asking(ours))

    ranked = sorted(pairs, key=lambda pair: (pair[0] != pair[1], pairs[pair], pair), reverse=True)
    assert index.nearest(*asking(theirs)) == {a: [b] for a, b in ranked if a in theirs}

    found = index.firsts(*asking(theirs))
    firsts = {b: a for a in reversed(theirs) for b in found.get(a, ())}
    assert firsts == {b: a for a in reversed(theirs) for b in ours if (a, b) in pairs}

    def clusters(edges):
        graph = np.zeros((30, 30), bool)
        graph[tuple(np.array(list(edges), int).T)] = True
        return connected_components(graph, directed=False)[1].tolist()

    parts = (index.links(*asking({n: small[n] for n in names[k::2]})) for k in range(2))
    assert clusters((a, b) for part in parts for a in part for b in part[a]) == clusters(pairs)


def test_the_current_release_is_read_once_for_all_held_out_partitions(tmp_path, monkeypatch):
    chats = Chats(tmp_path).write("train.jsonl", [said("Why?", "So.")])
    chats.write("test.jsonl", [said(f"What is {n}?", "That.") for n in range(8)])
    reads = counting(monkeypatch, inputs, "readable_current")
    assert chats.build(partition_rows=1)["configs"]["default"]["test"] == 8
    assert len(reads) == 1
