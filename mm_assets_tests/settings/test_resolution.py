import pytest

from mm_assets.errors import SettingsError
from mm_assets.settings.resolution import parse_assignments, resolve
from mm_assets.store.last_build import LAST_BUILD, resume_settings, save_settings
from mm_assets.store.store import Store


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "mm-assets.toml"


def remember(**flags):
    resolved = resolve(flags)
    (store := Store(resolved.settings.store)).mark()
    save_settings(store, LAST_BUILD, resolved)


def test_flags_outrank_the_environment_which_outranks_the_file(file, monkeypatch):
    file.write_text(
        "\ufeffmax_long_edge = 100\nmax_references = 1\nteacher_top_k = 1\nsource = 'a'"
    )
    monkeypatch.setenv("MM_ASSETS_MAX_REFERENCES", "2")
    monkeypatch.setenv("MM_ASSETS_TEACHER_TOP_K", "2")
    settings = resolve({"teacher_top_k": "3"}).settings
    assert (settings.max_long_edge, settings.max_references, settings.teacher_top_k) == (100, 2, 3)
    assert settings.source == str(file.parent / "a")


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("include=Chess, *Maze", ["Chess", "*Maze"]),
        ('include=["a,b"]', ["a,b"]),
        ("include=[23]D*", ["[23]D*"]),
        ("columns=question=prompt,answer=a", {"question": "prompt", "answer": "a"}),
        ("max_source_shards=none", None),
        ("system_prompt=none", "none"),
        ("system_prompt=a=b", "a=b"),
        ("revision= ", None),
        ("revision=123", "123"),
        ("image_splitting=true", True),
        ("model=org/name", "org/name"),
        ("source=s3://bucket/data/", "s3://bucket/data"),
    ],
)
def test_typed_text_becomes_the_value_that_was_meant(assignment, value):
    flags = parse_assignments([assignment])
    assert resolve(flags).settings.pick(*flags) == dict.fromkeys(flags, value)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("max_long_egde=1", "Did you mean 'max_long_edge'"),
        ("precision", "takes KEY=VALUE"),
        ("precision=half", "precision .* 'bfloat16' or 'float32'"),
        ("max_long_edge=32", "max_long_edge .* 64"),
        ("test_fraction=nan", "test_fraction"),
        ("test_fraction=0.999", "nothing for train"),
        ("min_test_groups=501", "above max_test_groups"),
        ("answer_format={answer.__class__}", "must hold {answer}"),
        ("answer_format={", "answer_format"),
        ("marker_format=draw", "<image_gen> exactly once"),
        ("device=gpu", "must be auto"),
        ("timezone=Mars/Olympus", "IANA"),
        ("columns=prompt", "a=b"),
        ("store=s3:/bucket", "plain URL"),
        ("source=simplecache::s3://bucket", "plain URL"),
        ("model=https://user:hush@host/model", "credentials"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_out(assignment, message):
    with pytest.raises(SettingsError, match=message):
        resolve(parse_assignments([assignment]))


@pytest.mark.parametrize("url", ["s3://key:hush/x@bucket/a", "https://host/a?signature=hush"])
def test_a_location_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(SettingsError, match="credentials") as caught:
        resolve({"source": url})
    assert "hush" not in str(caught.value)


def test_automation_resumes_the_last_build_but_a_new_command_does_not(monkeypatch):
    with monkeypatch.context() as shell:
        shell.setenv("MM_ASSETS_MAX_REFERENCES", "7")
        remember(source="data", max_long_edge="256")
    resumed = resume_settings({"teacher_top_k": 5}).settings
    assert (resumed.max_references, resumed.max_long_edge, resumed.teacher_top_k) == (7, 256, 5)
    assert resolve({}).settings.max_long_edge == 960


def test_edits_to_the_file_reach_automation_except_where_a_flag_decided(file, monkeypatch):
    file.write_text(
        "max_long_edge = 100\nmax_references = 1\nsystem_prompt = 'Hi'\ntower = 'bsq_encoder'"
    )
    remember(max_long_edge="256", system_prompt="")
    file.write_text("max_long_edge = 200\nmax_references = 2\nsystem_prompt = 'Hi'")
    monkeypatch.chdir("/")
    resumed = resume_settings({"store": str(file.parent / ".mm-assets")}).settings
    assert resumed.pick("max_long_edge", "max_references", "system_prompt", "tower") == {
        "max_long_edge": 256,
        "max_references": 2,
        "system_prompt": None,
        "tower": "root",
    }


def test_a_store_keeps_its_settings_when_the_file_is_gone(file):
    file.write_text("max_references = 9")
    remember()
    file.unlink()
    assert resume_settings({}).settings.max_references == 9
