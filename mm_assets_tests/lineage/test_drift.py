import shutil

from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.corpus import make_row, write_graph_shard, zebra_row
from mm_assets_tests.kit.project import CHESS_0, CHESS_1, MAZE


def drift(project, **flags):
    report = audit(str(project.store), flags={name: str(value) for name, value in flags.items()})
    assert report.passed
    return report.source, report.model, report.drift


def test_changed_new_and_gone_shards_are_drift_and_no_fault(built):
    built.build()
    built.write(CHESS_0, [make_row(50)])
    built.write(CHESS_1, [make_row(51)])
    (built.source / MAZE).unlink()
    notes = (f"{MAZE} is gone.", f"{CHESS_1} is new.", f"{CHESS_0} has changed.")
    assert drift(built) == ("drifted", "unchanged", notes)


def test_a_changed_overlay_is_drift(built):
    overlay = built.folder / "overlay"
    write_graph_shard(built.source, overlay, [zebra_row(30, reasoning=10)])
    built.build(overlay=overlay)
    assert drift(built)[0] == "unchanged"
    assert audit(str(built.store), deep=True).passed
    other = zebra_row(30, reasoning=10) | {"reasoning_image_10": zebra_row(31)["reasoning_image_1"]}
    write_graph_shard(built.source, overlay, [other])
    assert drift(built)[2][0].startswith("The overlay of Scientific")


def test_a_changed_model_is_drift_in_the_part_that_changed(built):
    model = built.own_model()
    built.build()
    edit_json(model / "preprocessor_config.json", lambda c: c.update(image_mean=[0.1, 0.2, 0.3]))
    source, state, (note,) = drift(built)
    assert (source, state) == ("unchanged", "drifted")
    assert note.startswith("The encoder contract differs in pixels")


def test_inputs_that_have_moved_are_out_of_reach_until_they_are_named(built):
    built.own_model()
    built.build()
    source = built.source.rename(built.folder / "moved source")
    model = built.model.rename(built.folder / "moved model")
    assert drift(built)[:2] == ("out of reach", "out of reach")
    assert drift(built, source=source, model=model) == ("unchanged", "unchanged", ())


def test_a_later_builds_settings_are_not_drift_but_its_locations_are_used(built):
    old = built.build()["release"]
    built.source = built.source.rename(built.folder / "moved source")
    built.build(answer_format=" So: {answer}")
    report = audit(str(built.store), old)
    assert (report.release, report.source, report.model) == (old, "unchanged", "unchanged")


def test_the_provenance_stands_in_for_a_lost_or_damaged_record_of_the_last_build(built):
    (built.store / "last-build.toml").write_text("[[[")
    assert drift(built)[:2] == ("unchanged", "unchanged")
    (built.store / "last-build.toml").unlink()
    shutil.rmtree(built.store / "scratch")
    assert drift(built)[:2] == ("unchanged", "unchanged")
