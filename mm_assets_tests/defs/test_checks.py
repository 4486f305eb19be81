import io

import dagster as dg
import pyarrow as pa
import pytest
from PIL import Image

from mm_assets.definitions import defs
from mm_assets.lineage import checks
from mm_assets.lineage.takedown.exclude import exclude
from mm_assets.pipeline.inputs import Inputs
from mm_assets.sources.identity import sample_id
from mm_assets.store.formats.tables import MANIFEST, keep_table, read_table
from mm_assets.store.releases import current_id, provenance_name, publish
from mm_assets.store.store import Store
from mm_assets_tests.kit.corpus import make_row, png, saved
from mm_assets_tests.kit.orchestration import QUIET, errors, run
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE
from mm_assets_tests.kit.stores import file_of, flip


def published(project):
    store = Store(project.store)
    return checks.Published(store, current_id(store))


def with_manifest(project, edit):
    """The release, had a bug given it other manifest rows."""
    made = published(project)
    rows = edit(read_table(made.store, made.release.manifest).to_pylist())
    file = keep_table(made.store, "split_manifest", pa.Table.from_pylist(rows, MANIFEST))
    release = made.release.model_copy(update={"manifest": file}).identified()
    publish(made.store, release, made.provenance.model_copy(update={"release": release.id}))
    return published(project)


def ids(verdict):
    return {offender.id for offender in verdict.offenders}


def evaluations(result):
    return {check.check_name: check for check in result.get_asset_check_evaluations()}


def listed(evaluation):
    return [record.data["id"] for record in evaluation.metadata["offending_ids"].records]


def test_the_reject_rate_warns_then_stops_a_release_and_the_other_checks_pass(instance, built):
    found = evaluations(run(instance, ["cache_release"]))
    assert [name for name, check in found.items() if not check.passed] == ["reject_rate"]
    assert len(found) == 7
    assert found["reject_rate"].severity.value == "WARN"
    assert listed(found["reject_rate"]) == [sample_id("Chess", CHESS_1, 4)]

    before, strict = current_id(Store(built.store)), {"max_reject_fraction": 0.1}
    found = evaluations(run(instance, ["split_manifest"], **strict))
    assert found["reject_rate"].severity.value == "ERROR"
    result = run(instance, ["cache_release"], **strict, test_fraction=0)
    assert "Chess loses 11.1% of its 9 rows" in errors(instance, result)[0]
    assert current_id(Store(built.store)) == before

    built.write(CHESS_0, [make_row(0, question=f"Number {n}?") for n in range(20)])
    assert evaluations(run(instance, ["split_manifest"]))["reject_rate"].passed


def test_checks_alone_take_no_lock_and_audit_every_file(instance, built):
    flip(built.store / file_of(built, "tokens").name)
    keys = {dg.AssetCheckKey(dg.AssetKey("cache_release"), n) for n in ("audit", "row_accounting")}
    job = defs.resolve_job_def("build_cache").get_subset(
        asset_selection=set(), asset_check_selection=keys
    )
    with Store(built.store).files.lock("a build", 0, print):
        found = evaluations(job.execute_in_process(QUIET, instance))
    assert found.keys() == {"audit", "row_accounting"}
    assert found["audit"].description.startswith(("The audit found", "`The audit found"))
    assert not found["audit"].passed


def test_row_accounting_names_lost_repeated_and_unknown_rows(built):
    made = with_manifest(built, lambda rows: [*rows[1:], rows[2], {**rows[3], "row": 7}])

    miscounted = provenance_name(made.release.id)
    lost = {sample_id("Chess", CHESS_0, n) for n in (0, 2, 7)}
    assert ids(checks.row_accounting(made)) == {
        *lost,
        miscounted,
        made.release.attachments["index"].name,
    }


def test_split_integrity_names_straddling_groups_and_moved_ones(built):
    built.write(CHESS_0, [make_row(0), make_row(0, answer="Or so."), make_row(1)])
    built.build()

    def move(rows):
        for row in (rows[0], rows[-1]):
            row["split"] = "test" if row["split"] == "train" else "train"
        return rows

    assert ids(checks.split_integrity(with_manifest(built, move))) == {
        sample_id("Chess", CHESS_0, 0),
        sample_id("Chess", CHESS_0, 1),
        sample_id("Maze & Co", MAZE, 3),
    }


@pytest.mark.parametrize("same_bytes", [True, False])
def test_a_picture_on_both_sides_of_a_split_is_a_leak_however_it_was_saved(project, same_bytes):
    picture = Image.open(io.BytesIO(png(7)))
    copies = [saved(picture, compress_level=1 if same_bytes else n) for n in (0, 1, 9)]
    project.write(MAZE, [make_row(20 + n, pictures=[data]) for n, data in enumerate(copies)])
    project.build(split_unit="group")

    made = published(project)
    verdict = checks.held_out_leaks(made)

    maze = {sample_id("Maze & Co", MAZE, row) for row in range(3)}
    splits = dict(zip(*made.manifest(["sample_id", "split"]).to_pydict().values(), strict=True))
    assert ids(verdict) == {sample for sample in maze if splits[sample] != "train"}
    assert verdict.warning
    assert 'split_unit = "images"' in verdict.summary
    project.build(split_unit="images")
    assert not checks.held_out_leaks(published(project)).offenders


def test_contract_agreement_names_a_shard_tokenized_under_another_contract(built):
    earlier = published(built).provenance.partition_receipts
    built.build(system_prompt="Draw.")
    made = published(built)
    made.provenance.partition_receipts[MAZE] = earlier[MAZE]

    publish(made.store, made.release, made.provenance)
    offenders = checks.contract_agreement(published(built)).offenders
    why = {offender.id: offender.why for offender in offenders}
    assert (
        "its input tokenizer"
        in why[f"receipts/tokenized_rows/{earlier[MAZE]['tokenized_rows']}.json"]
    )


def test_freshness_names_new_changed_and_orphaned_shards(built):
    def freshness(**settings):
        inputs = Inputs(built.resolved(**settings).settings)
        verdict = checks.release_freshness(published(built), inputs)
        return {offender.id: offender.why for offender in verdict.offenders}

    assert freshness() == {}
    assert list(freshness(test_fraction=0.5)) == [published(built).release.id]
    assert freshness(max_long_edge=64)[MAZE] == "is stale from tokenized_rows on"

    exclude(str(built.store), [], [sample_id("Chess", CHESS_0, 0)], "Asked.")
    assert list(freshness().values()) == ["was built under other exclusions"]

    built.write("New/train-0.parquet", [make_row(30)])
    built.write(CHESS_0, [make_row(31)])
    (built.source / MAZE).unlink()
    assert freshness() == {
        "New/train-0.parquet": "is new",
        CHESS_0: "is stale from source_shards on",
        MAZE: "is orphaned",
    }
