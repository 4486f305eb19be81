"""Stores that a faulty build wrote: every digest and seal holds, and the content is wrong."""

import shutil
from dataclasses import replace
from itertools import chain
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from mm_assets import graph
from mm_assets.errors import StoreError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.checks import require_sound
from mm_assets.pipeline.steps import split_manifest
from mm_assets.sources.identity import sample_id
from mm_assets.store import releases
from mm_assets.store.formats.index import IndexWriter
from mm_assets.store.formats.segments import FeatureKind, write_segment
from mm_assets.store.formats.tables import TableWriter
from mm_assets.store.formats.tensors import RowType
from mm_assets.store.formats.tokens import TokensWriter
from mm_assets.store.ledger import Ledger, open_ledger
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import seal
from mm_assets.store.store import Store, receipt_name, references_name
from mm_assets_tests.kit.corpus import edited, make_row, png, zebra_row
from mm_assets_tests.kit.forging import with_references
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import current_records, file_of


def build_anew(project, **settings):
    """From no receipts, past the gate, whose refusal it returns. The segments stay."""
    for folder in ("receipts", "releases", "ledgers"):
        shutil.rmtree(project.store / folder)
    with mock.patch.object(graph, "require_sound"):
        release = project.build(**settings)["release"]
    try:
        require_sound(Store(project.store), release)
    except StoreError as error:
        return str(error)


def assert_found(project, *names_and_words):
    faults = audit(str(project.store), drift=False).faults
    for name, words in zip(names_and_words[::2], names_and_words[1::2], strict=True):
        assert any(fault.name == name and words in fault.fault for fault in faults), (words, faults)


def first_pad_moved(ids, record, **_):
    ids[record["image_spans"][0][0][0]] = 0
    return {}


TOKEN_EDITS = [
    (lambda labels, **_: {"labels": np.roll(labels, -1)}, "label rule"),
    (lambda ids, **_: {"labels": ids}, "label rule"),
    (lambda labels, **_: {"labels": labels * 0 - 100}, "generation markers"),
    (lambda mask, **_: {"mask": np.roll(mask, 1)}, "generated mask"),
    (lambda ids, **_: {"ids": ids + 10**6}, "outside the vocabulary"),
    (lambda ids, **_: {"ids": np.r_[ids[1], ids[1:]]}, "content key"),
    (lambda **parts: {k: parts[k][1:] for k in ("ids", "labels", "mask")}, "another length"),
    (first_pad_moved, "pads that do not match"),
    (lambda grids, **_: {"grids": [(1, 2 * h, w) for _, h, w in grids]}, "not those of the"),
    (lambda ids, **_: {"rejected": (ids, ids)}, "rejected side"),
    (lambda record, **_: {"record": record | {"tools": [{}]}}, "content id"),
    (lambda keys, **_: {"keys": keys[::-1]}, "not those of the sample's images"),
    (lambda record, **_: {"record": record | {"row": 77}}, "another sample's record"),
]


def test_tokens_that_do_not_line_up_fail(built, monkeypatch):
    """Each edit has a shard of its own, whose rows generate pictures too."""
    shutil.rmtree(built.source)
    add, edits = TokensWriter.add, {}
    for number, (edit, _) in enumerate(TOKEN_EDITS):
        built.write(shard := f"Chess/train-{number:02}.parquet", [zebra_row(number)])
        edits[sample_id("Chess", shard, 0)] = edit

    def faulty(self, input_ids, labels, generated_mask, grids, feature_keys, record, rejected):
        parts = {"ids": input_ids.copy(), "labels": labels.copy(), "mask": generated_mask.copy()}
        parts |= {"grids": grids, "keys": feature_keys, "record": record, "rejected": rejected}
        add(self, *(parts | edits[record["sample_id"]](**parts)).values())

    monkeypatch.setattr(TokensWriter, "add", faulty)
    build_anew(built)
    files = [one.files["tokens"].name for one in current_records(built)[0].partitions]
    assert_found(built, *chain(*zip(files, (words for _, words in TOKEN_EDITS), strict=True)))


class Unbound(FeatureKind):
    def checksum(self, output, key, data):
        return FeatureKind("0" * 64, self.outputs).checksum(output, key, data)


def of_references(edit):
    return with_references(lambda store, stage, references: edit(references))


def of_kind(edit):
    def rewritten(store, stage, references):
        entries = {key: references.read(store, n) for n, key in enumerate(references.key_list())}
        return write_segment(store, stage, edit(references.kind), entries, None)

    return with_references(rewritten)


def one_misplaced(references):
    """The second entry, which is not among those that an audit reads, points to the first."""
    offsets = references.offsets.copy()
    offsets[1] = offsets[0]
    return replace(references, offsets=offsets)


def as_bytes(kind):
    return replace(kind, outputs={n: RowType("U8", (t.size,)) for n, t in kind.outputs.items()})


@pytest.mark.parametrize(
    ("forge", "blamed", "words"),
    [
        (of_references(lambda r: r.take(np.arange(len(r))[::-1])), "entries", "another order"),
        (of_references(lambda r: replace(r, rows=r.rows - 1)), "entries", "numbers of rows"),
        (of_references(lambda r: replace(r, rows=r.rows * 0)), "entries", "numbers of rows"),
        (of_references(one_misplaced), "references", "other bytes than those of its entries"),
        (of_kind(lambda k: replace(k, contract="0" * 64)), "entries", "release's contract"),
        (of_kind(lambda k: Unbound(k.contract, k.outputs)), "segment", "checksums"),
        (of_kind(as_bytes), "entries", "another type or shape"),
    ],
)
def test_features_that_do_not_line_up_fail(taught, teaching, monkeypatch, forge, blamed, words):
    monkeypatch.setattr(*forge)
    build_anew(taught, **teaching)
    faults = {fault.name: fault.fault for fault in audit(str(taught.store), drift=False).faults}
    for model, output in (("encoder", "codes"), ("teacher", "teacher_ids")):
        entries = file_of(taught, f"{model}_entries")
        names = {"entries": entries.name, "references": references_name(entries)}
        assert words in faults[names.get(blamed) or file_of(taught, output).name]


@pytest.mark.parametrize(
    ("column", "edit", "output", "words"),
    [
        (
            "conversation",
            lambda row: row | {"sample_id": "f" * 24},
            "rows",
            "not those of their rows",
        ),
        ("reason", lambda row: row | {"row": 0}, "rows", "loses rows|repeats or invents"),
        (
            "content_key",
            lambda row: row | {"content_id": "f" * 64},
            "samples",
            "other ids or groups",
        ),
        ("content_key", lambda row: row | {"row": 0}, "samples", "loses rows"),
    ],
)
def test_rows_that_do_not_add_up_fail(built, monkeypatch, column, edit, output, words):
    add = TableWriter.add
    monkeypatch.setattr(TableWriter, "add", lambda s, r: add(s, edit(r) if column in r else r))
    assert "row_accounting" in build_anew(built)
    name = file_of(built, output).name
    assert_found(built, *chain(*((name, one) for one in words.split("|"))))


def edit_table(monkeypatch, column, edit):
    keep_table = split_manifest.keep_table
    manifest_rows = split_manifest._manifest_rows

    def edited(table):
        if column not in table.column_names:
            return table
        return pa.Table.from_pylist(edit(table.to_pylist()), table.schema)

    monkeypatch.setattr(split_manifest, "keep_table", lambda s, n, t: keep_table(s, n, edited(t)))
    monkeypatch.setattr(split_manifest, "_manifest_rows", lambda *a: edited(manifest_rows(*a)))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda rows: rows[1:], "loses rows"),
        (lambda rows: [row | {"cache_index": 0} for row in rows], "disagrees with the samples"),
        (lambda rows: [row | {"split": "dev"} for row in rows], "disagrees with the samples"),
        (lambda rows: [*rows[:-1], rows[-1] | {"shard": "stray"}], "disagrees with the samples"),
        (lambda rows: [row | {"split": "train"} for row in rows], "another split than the ledger"),
    ],
)
def test_a_manifest_that_misstates_its_samples_fails(built, monkeypatch, edit, words):
    edit_table(monkeypatch, "split", edit)
    assert "No release was published" in build_anew(built)
    assert_found(built, current_records(built)[0].manifest.name, words)


@pytest.mark.parametrize("name", ["ids", "places", "splits", "rows", "lengths"])
def test_an_index_that_misstates_the_manifest_fails(built, monkeypatch, name):
    append = IndexWriter.append
    monkeypatch.setattr(IndexWriter, "append", lambda s, n, r: append(s, n, r ^ (n == name)))
    build_anew(built)
    index = current_records(built)[0].attachments["index"]
    assert_found(built, index.name, "disagrees with the manifest")


def test_a_reject_that_the_release_leaves_out_fails(built, monkeypatch):
    edit_table(monkeypatch, "reason", lambda rows: rows[1:])
    build_anew(built)
    release = current_records(built)[0]
    assert_found(built, release.rejects.name, f"does not list the rejects of {CHESS_0}")
    assert_found(built, releases.provenance_name(release.id), "counts other rows")


@pytest.mark.parametrize(("unit", "words"), [("group", "groups in"), ("images", "split units in")])
def test_a_group_or_unit_in_two_splits_fails(built, monkeypatch, unit, words):
    same = make_row(4)
    reworded = edited(same, question="Look. What is it?")
    built.write(MAZE, [same, same if unit == "group" else reworded])
    edit_table(monkeypatch, "split", lambda rows: [*rows[:-1], rows[-1] | {"split": "test"}])
    build_anew(built, split_unit=unit)
    assert_found(built, current_records(built)[0].manifest.name, f"has {words} more than one split")


def test_placements_that_never_reached_the_ledger_fail(built, monkeypatch):
    monkeypatch.setattr(Ledger, "append", lambda self, placements: None)
    assert "No release was published" in build_anew(built)
    assert_found(built, current_records(built)[0].manifest.name, "that the ledger lacks")


def test_a_ledger_entry_that_moves_a_placed_unit_fails(built):
    store, (_, provenance) = Store(built.store), current_records(built)
    settings = {name: provenance.settings[name] for name in split_manifest.SPLIT_SETTINGS}
    ledger, placements = open_ledger(store, settings, [])
    placements["split"] = 2
    ledger.append(placements)
    rewrite_provenance(built, ledger=ledger.files)
    assert_found(built, ledger.files[2].name, "moves units")


def rewrite_provenance(project, **changes):
    provenance = current_records(project)[1].model_copy(update=changes)
    name = releases.provenance_name(provenance.release)
    (project.store / name).write_bytes(seal(provenance))
    return name


def rewrite_receipt(project, stage, edit):
    """Under its new key, and named by the provenance."""
    partitions = current_records(project)[1].partition_receipts
    receipt = Store(project.store).receipt(stage, partitions[MAZE][stage]).model_dump()
    edit(receipt)
    forged = Receipt(**receipt)
    name = receipt_name(stage, forged.spec.key)
    (project.store / name).write_bytes(seal(forged))
    rewrite_provenance(
        project, partition_receipts=partitions | {MAZE: partitions[MAZE] | {stage: forged.spec.key}}
    )
    return name


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        ("source_shards", "shard"),
        ("source_shards", "path"),
        ("graph_overlay", "shard"),
        ("graph_overlay", "overlay"),
        ("validated_rows", "shard"),
        ("tokenized_rows", "rows"),
        ("tokenized_rows", "tokenizer"),
        ("encoded_cache", "requests"),
        ("encoded_cache", "encoder"),
        ("teacher_topk", "samples"),
        ("teacher_topk", "teacher"),
    ],
)
def test_a_receipt_that_read_something_else_breaks_the_chain(taught, stage, name):
    forged = rewrite_receipt(taught, stage, lambda r: r["work"]["inputs"].update({name: "0" * 64}))
    provenance = releases.provenance_name(current_records(taught)[0].id)
    broken = f"breaks the chain: its input {name} is 000"
    assert_found(taught, forged, broken, provenance, "published from other receipts")


def test_a_receipt_under_other_settings_fails(built):
    def edit(receipt):
        receipt["work"]["settings"]["max_long_edge"] = 64

    assert_found(built, rewrite_receipt(built, "tokenized_rows", edit), "max_long_edge = 64")


def test_a_receipt_that_made_other_files_fails(built):
    other = {"encoder_entries": file_of(built, "encoder_entries", 0).model_dump()}
    forged = rewrite_receipt(built, "encoded_cache", lambda r: r.update(outputs=other))
    assert_found(built, forged, "made other encoder_entries than the release holds")


def test_a_provenance_that_misstates_the_release_fails(built):
    release, provenance = current_records(built)
    encoder = provenance.contracts["encoder"]
    other = type(encoder)(**encoder.model_dump() | {"identity": {"weights": "other"}})
    name = rewrite_provenance(
        built,
        contracts=provenance.contracts | {"encoder": other},
        settings=provenance.settings | {"precision": "float32"},
        partition_receipts={MAZE: provenance.partition_receipts[MAZE]},
        ledger=provenance.ledger[:1],
    )
    for words in ("another encoder contract", "other shards", "both copies"):
        assert_found(built, name, words)
    assert_found(built, release.contracts["encoder"].name, "precision = 'bfloat16'")


def test_the_gate_reads_no_features(built):
    shutil.rmtree(built.store / "data" / "encoded_cache")
    require_sound(Store(built.store), release := current_records(built)[0].id)
    assert not audit(str(built.store), release, drift=False).passed


def test_awkward_stores_that_are_right_pass(built):
    """Repeated pictures and rows, no question picture, an empty shard and one of rejects alone."""
    built.write(MAZE, [make_row(1, pictures=[png(7)] * 3)] * 2)
    built.write("Maze & Co/train-1.parquet", [zebra_row(2, problem=0, reasoning=3, size=(40, 90))])
    built.write("Maze & Co/train-2.parquet", [])
    built.write("Void/train-0.parquet", [make_row(3, answer=""), make_row(4, size=(2000, 2))])
    built.build(system_prompt="Be brief.", split_unit="images")
    report = audit(str(built.store), deep=True)
    assert (report.faults, report.samples_remade) == ((), 7)
