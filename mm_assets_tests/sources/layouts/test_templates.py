import pytest

from mm_assets.errors import SettingsError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.validation import results, spoken


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_templates_make_any_table_readable(read, name):
    rows = [
        {"image": "1.png", "Item Name": "cup", "bbox": [1, 2, 3, 4], "hint": hint}
        for hint in ("Left.", None)
    ]
    found = read(
        *rows,
        name=name,
        prompt_template='Find {{ row["Item Name"] }}.{% if hint %} {{ hint }}{% endif %}<image>',
        reply_template="{{ bbox }} is {{ bbox[2] - bbox[0] }} wide",
    )
    assert spoken(found) == [
        [("user", f"Find cup.{more}", 0), ("assistant", "[1, 2, 3, 4] is 2 wide")]
        for more in (" Left.", "")
    ]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"question": "q", "n": "a"}, {"reply_template": "{{ n }}"}),
        ({"n": "q", "answer": "a"}, {"prompt_template": "{{ n }}"}),
        ({"n": "a"}, {"reply_template": "{{ n }}", "caption_prompt": "q"}),
        ({"question": "q", "text": "a"}, {"prompt_template": "{{ question }}"}),
        (said("q", "old", n="a"), {"reply_template": "{{ n }}"}),
        (said("q", n="a"), {"reply_template": "{{ n }}"}),
        (said("Q", "a"), {"prompt_template": "{{ messages[0].content | lower }}"}),
        ({"n": "q", "chosen": "a", "rejected": "b"}, {"prompt_template": "{{ n }}"}),
        (
            {"conversations": '[{"Q": "q", "A": "a"}]'},
            {
                "prompt_template": "{{ (conversations | fromjson)[0].Q }}",
                "reply_template": "{{ (conversations | fromjson)[0].A }}",
            },
        ),
    ],
    ids=lambda value: ",".join(value),
)
def test_one_template_writes_its_side_in_any_layout(read, row, settings):
    found = read(row | {"image": "1.png"}, **settings)
    assert spoken(found) == [[("user", 0, "q"), ("assistant", "a")]]


def test_a_value_is_text_as_typed_and_never_a_template(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": "q", "x": "{{ 7 * 7 }} & <b>", "y": 3.50}')
    found = results(tmp_path, reply_template="{{ x }} {{ y }} {{ y * 2 }}")
    assert spoken(found)[0][1] == ("assistant", "{{ 7 * 7 }} & <b> 3.50 7.0")


@pytest.mark.parametrize(
    ("template", "detail"),
    [
        ("{{ absent }}", "'absent' is undefined"),
        ("{% if absent %}a{% endif %}b", "'absent' is undefined"),
        ("{{ gap }}", "'gap' is null"),
        ("{{ 'a' ~ gap }}", "'gap' is null"),
        ("{{ listed | join }}", "an item of 'listed' is null"),
        ("{{ box.values }}", "method"),
        ("{{ 'a' ~ listed }}", "an item of 'listed' is null"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ question | dictsort }}", "items"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ question * 10**7 }}", "too large"),
        ("{{ 9 ** (9**6) }}", "too large"),
        ("{% for _ in range(2000) %}{% set _ = range(2000) %}{% endfor %}", "steps"),
        ("{{ question.__class__ }}", "unsafe"),
        ("{{ listed.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_rejects_the_row_and_teaches_no_none(read, template, detail):
    row = {"question": "q", "gap": None, "listed": ["a", None], "box": {"values": 1}}
    (found,) = read(row, reply_template=template)
    assert found.reason == "unfilled_template"
    assert detail in found.detail


@pytest.mark.parametrize("template", ["{{ x", "{{ [1, 2] | random }}"])
def test_a_template_that_is_wrong_for_every_row_is_a_wrong_setting(read, template):
    with pytest.raises(SettingsError, match=r"^Setting reply_template is not valid Jinja"):
        read({"question": "q"}, reply_template=template)


def test_what_templates_leave_out_is_still_unread(read):
    row = {"question": "q", "choices": ["x", "y"], "answer": 1}
    assert spoken(read(row, prompt_template="{{ question }}")) == ["unread_field"]
    listing = "{{ question }} (A) {{ choices[0] }} (B) {{ choices[1] }}"
    assert spoken(read(row, prompt_template=listing)) == [
        [("user", "q (A) x (B) y"), ("assistant", "B")]
    ]
    grounded = said("Find <ref-object>", "<bbox>", objects={"ref": ["cup"], "bbox": [[1, 2]]})
    assert spoken(read(grounded, reply_template="{{ objects.bbox[0] }}")) == ["unread_field"]


def test_an_exclusion_knows_a_row_however_templates_reword_it(read):
    row = {"question": "q", "answer": "a", "n": 1}
    assert read(row)[0].fields_id == read(row, reply_template="{{ n }}")[0].fields_id
    tables = read({"n": 1}, {"n": 2}, prompt_template="q", reply_template="{{ n }}")
    assert tables[0].fields_id != tables[1].fields_id


def test_a_template_stops_at_the_longest_text(read):
    template = "{% for _ in range(200) %}{{ question }}{% endfor %}{{ never_reached }}"
    found = read({"question": "q"}, reply_template=template, max_text_characters=100)
    assert spoken(found) == ["row_too_large"]


def test_a_filter_that_yields_items_writes_a_list(read):
    found = read({"question": "q", "n": ["a"]}, reply_template="{{ n | map('upper') }}")
    assert spoken(found)[0][1] == ("assistant", '["A"]')


def test_a_false_label_that_a_template_reads_marks_no_bad_reply(read):
    found = read({"question": "q", "label": False}, reply_template="{{ 'y' if label else 'n' }}")
    assert spoken(found)[0][1] == ("assistant", "n")
