import shutil
from dataclasses import replace

import numpy as np
import pytest

from mm_assets.chat.labels import Labeller
from mm_assets.lineage.audit import DEEP, audit, tolerance
from mm_assets.sources.layouts.messages import Messages
from mm_assets_tests.kit.checkpoints import edit_json, write_idefics3
from mm_assets_tests.kit.corpus import make_row
from mm_assets_tests.kit.forging import with_entries
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import file_of


def deep(project, release=None, **options):
    return audit(str(project.store), release, deep=True, drift=False, **options)


def build_wrongly(project, owner, name, faulty, **settings):
    """The store passes a plain audit. Returns what a deep one says of each file."""
    for folder in ("receipts", "releases"):
        shutil.rmtree(project.store / folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, faulty)
        project.build(**settings)
    assert audit(str(project.store), drift=False).passed
    return {fault.name: fault.fault for fault in deep(project).faults}


def flipping(share):
    def edit(entries):
        for data in entries:
            bits = np.unpackbits(np.frombuffer(data, np.uint8))
            bits[:: round(1 / share)] ^= 1
            yield np.packbits(bits).tobytes()

    return edit


def test_a_sound_store_passes_with_bits_features_and_a_teacher(built_once, taught_once):
    for project in (built_once, taught_once):
        report = deep(project)
        assert (report.faults, report.samples_remade) == ((), 6)


def test_tiled_features_in_float32_pass(built):
    model = write_idefics3(built.folder / "idefics3")
    built.write(MAZE, [make_row(4, size=(150, 70))])
    built.build(model=model, teacher_model=model, image_splitting=True, precision="float32")
    assert deep(built).faults == ()


@pytest.mark.parametrize(
    ("share", "words"), [(0.005, None), (0.017, "of all bits differ"), (0.04, "bits of an image")]
)
def test_bits_fail_only_beyond_the_tolerance(built, share, words):
    faults = build_wrongly(built, *with_entries("codes", flipping(share)))
    assert len(faults) > 0 if words else not faults
    assert all(words in fault for fault in faults.values())
    assert faults.keys() <= {file_of(built, "codes", number).name for number in (0, 1)}


@pytest.mark.parametrize(
    ("output", "blamed", "edit"),
    [
        ("codes", "codes", lambda data: data[::-1]),
        ("deepstack_0", "deepstack_0", lambda data: [b"\xff" * len(one) for one in data]),
        ("teacher_ids", "teacher_logprobs", lambda data: [one[4:] + one[:4] for one in data]),
    ],
)
def test_wrong_features_extras_or_teacher_outputs_fail(taught, teaching, output, blamed, edit):
    faults = build_wrongly(taught, *with_entries(output, edit), **teaching)
    assert faults.keys() == {file_of(taught, blamed, number).name for number in (0, 1)}


def test_one_wrong_id_fails(built):
    finish = Labeller.finish

    def faulty(self, *arguments):
        rendered = finish(self, *arguments)
        return replace(rendered, input_ids=np.r_[rendered.input_ids[1], rendered.input_ids[1:]])

    faults = build_wrongly(built, Labeller, "finish", faulty)
    assert "tokens that the rows do not give" in faults[file_of(built, "tokens").name]


def test_text_that_is_not_the_sources_fails(built):
    read, wrong = Messages.read, make_row(answer="Wrong.")["messages"]

    def faulty(self, record):
        return read(self, replace(record, fields=record.fields | {"messages": wrong}))

    faults = build_wrongly(built, Messages, "read", faulty)
    assert "rows that the source does not give" in faults[file_of(built, "rows").name]


def test_the_seed_decides_the_sample_and_every_config_is_in_it(built):
    build_wrongly(built, *with_entries("codes", flipping(0.5)))
    reports = [deep(built, samples=2, seed=seed) for seed in (0, 0, 1)]
    assert reports[0] == reports[1] != reports[2]
    assert all(len({fault.name for fault in report.faults}) == 2 for report in reports)


def test_an_old_release_is_remade_under_its_own_settings_from_where_things_are_now(built):
    old = built.build()["release"]
    built.source = built.source.rename(built.folder / "moved")
    built.build(answer_format=" So: {answer}")
    assert deep(built, old).passed


def test_the_recorded_source_is_used_where_the_last_builds_has_changed(built):
    old = audit(str(built.store), drift=False).release
    built.write(CHESS_0, built.rows[CHESS_0][:2])
    built.build()
    assert deep(built, old).passed


def test_it_fails_and_says_why_without_the_releases_own_inputs(built):
    def why():
        (fault,) = deep(built).faults
        assert fault.name == DEEP
        return fault.fault

    model = built.own_model()
    built.build()
    edit_json(model / "preprocessor_config.json", lambda c: c.update(image_mean=[0.1, 0.2, 0.3]))
    assert "encoder contract has changed since the release, in pixels" in why()
    built.write(MAZE, [make_row(60)])
    assert f"{MAZE} or its overlay has changed" in why()
    shutil.rmtree(built.source)
    assert CHESS_0 in why()


def test_chance_does_not_fail_a_small_image_that_is_within_the_contract():
    bits, limits = 4 * 1024, tolerance.TOLERANCES["float32"]
    wrong = np.random.default_rng(0).binomial(bits, limits.bits_overall, 10_000)
    assert bits * limits.bits < wrong.max() <= tolerance.allowed_bits(bits, limits.bits)


def test_a_teachers_near_ties_may_trade_places_and_its_clear_choices_may_not():
    def top(ids, logprobs):
        return {
            "teacher_ids": np.array([ids]),
            "teacher_logprobs": np.array([logprobs], np.float16),
            "teacher_other_logprob": np.array([[-2]], np.float16),
        }

    tied, clear = [-1, -1.002, -3], [-0.2, -4, -5]
    limit = tolerance.TOLERANCES["float32"].teacher
    assert tolerance.teacher_error(top([1, 2, 3], tied), top([2, 1, 9], tied)) < limit
    assert tolerance.teacher_error(top([1, 2, 3], clear), top([2, 1, 3], clear)) > 1
