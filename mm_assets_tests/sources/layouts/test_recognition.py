import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mm_assets.errors import SettingsError, ShardError
from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.validation import results, spoken

ASKED, TOLD = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
PLAIN = [("user", "q"), ("assistant", "a")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, TOLD], "image": "1.png"},
        {
            "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}],
            "images": ["1.png"],
        },
        {"messages": {"role": ["user", "assistant"], "content": ["q", "a"]}, "image": "1.png"},
        {"texts": [{"user": "q", "assistant": "a", "source": "s"}], "images": ["1.png"]},
        {"prompt": "q", "completion": "a", "image": "1.png"},
        {"Question": "q", " Answer": "a", "IMAGE": "1.png"},
        {"query": "q", "response": "a", "images": "1.png"},
        {"prompt": [ASKED], "completion": [TOLD], "images": ["1.png"]},
        {"instruction": "q", "output": "a", "image_path": "1.png"},
        {"question": "q", "answer": "a", "image_1": "1.png", "image_2": None},
        {"question": "q", "answer": "a", "imageURL": "1.png"},
        {"img": "1.png", "text": "a"},
        {"image": "1.png", "text": "a"},
        {"image": "1.png", "caption": "<image>\na"},
        {"file_name": "1.png", "txt": "a"},
    ],
    ids=",".join,
)
def test_every_spelling_of_a_layout_gives_the_conversation(read, name, row):
    found = read(row, name=name, caption_prompt="q")
    assert spoken(found) == [[("user", 0, "q"), ("assistant", "a")]]
    assert found[0].conversation.metadata == {}


def test_pairs_and_a_history_are_turns(read):
    pairs = {"texts": [{"user": "1", "assistant": "2"}, {"user": "q", "assistant": "a"}]}
    history = {"history": [["1", "2"]], "query": "q", "response": "a"}
    expected = [[("user", "1"), ("assistant", "2"), *PLAIN]]
    assert spoken(read(pairs)) == spoken(read(history)) == expected


def test_two_layouts_that_fit_are_both_named_until_one_is_set(read):
    row = {"conversations": said("q", "a")["messages"], "image": "1.png", "caption": "c"}
    with pytest.raises(ShardError, match=r"^a\.jsonl fits the layouts messages and caption\."):
        read(row)
    assert spoken(read(row, layout="messages")) == [[("user", 0, "q"), ("assistant", "a")]]
    assert spoken(read(row, layout="caption"))[0][1] == ("assistant", "c")


def test_messages_outrank_the_fields_that_they_were_made_of(read):
    assert spoken(read(said("q now", "a", question="q", answer="a"))) == [
        [("user", "q now"), ("assistant", "a")]
    ]
    assert spoken(read(said("q", "a", image="1.png", text="c")))[0][1] == ("assistant", "a")
    assert read(said("q", "a", question="another", answer="a"))[0].reason == "unread_field"
    with pytest.raises(ShardError, match="fits the layouts messages and prompt"):
        read(said("q", "a", prompt="q", completion="a"))


def test_fields_that_fit_no_layout_are_listed_until_columns_renames_them(read):
    row = {"problem": "q", "solution": "a"}
    with pytest.raises(ShardError, match=r"^a\.jsonl has the fields 'problem', 'solution'.*col"):
        read(row)
    assert spoken(read(row, columns={"prompt": "problem", "completion": "solution"})) == [PLAIN]


def test_an_unknown_layout_is_a_wrong_setting(read):
    with pytest.raises(SettingsError, match="layout"):
        read(said("q", "a"), layout="alpaca")


def test_two_names_for_one_field_must_agree_until_one_is_chosen(read):
    rows = [{"prompt": prompt, "question": "q", "answer": "a"} for prompt in ("q", None, "other")]
    assert spoken(read(*rows)) == [PLAIN, PLAIN, "ambiguous_field"]
    assert spoken(read(*rows, columns={"prompt": "question"})) == [PLAIN] * 3


def test_a_picture_field_that_first_occurs_late_is_read(read):
    found = read(*[said("q", "a")] * 150, said("q", "a", image="2.png"))
    assert [image.width for image in found[-1].conversation.media] == [2]


def test_unused_fields_are_metadata_unless_keep_columns_chooses(read):
    row = said("q", "a", id=7, score=0.5, ok=True, lang="en", tags=["x"], gap=float("nan"))
    kept = {"id": 7, "score": 0.5, "ok": True, "lang": "en", "tags": ["x"], "meta": {"n": 1}}
    assert read(row | {"meta": {"n": 1}, "long": [0] * 10_000})[0].conversation.metadata == kept
    chosen = read(row, keep_columns=["t*", "id"])[0]
    assert chosen.conversation.metadata == {"id": 7, "tags": ["x"]}


def test_alpacas_input_follows_its_instruction(read):
    rows = [{"instruction": "q", "input": more, "output": "a"} for more in ("1 + 1", "", None)]
    found = read(*rows)
    assert spoken(found) == [[("user", "q\n1 + 1"), PLAIN[1]], PLAIN, PLAIN]
    assert found[0].conversation.metadata == {}
    other = {"question": "q", "input": "x", "answer": "a"}
    assert spoken(read(other)) == ["unread_field"]
    assert spoken(read(other, columns={"input": "input"})) == [[("user", "q\nx"), PLAIN[1]]]


def test_a_file_mistaken_for_zebra_cot_is_told_of_the_setting_layout(read):
    row = {"question": "q", "answer": "a", "problem_image_1": "1.png"}
    with pytest.raises(ShardError, match="the setting layout"):
        read(row)
    assert spoken(read(row, layout="prompt", columns={"image": "problem_image_1"})) == [
        [("user", 0, "q"), PLAIN[1]]
    ]


def test_a_zebra_cot_column_that_occurs_twice_fails_the_shard(tmp_path):
    names = ["Question", "Question", "Text Reasoning Trace", "Final Answer"]
    pq.write_table(pa.table([["text"]] * 4, names=names), tmp_path / "a.parquet")
    with pytest.raises(ShardError, match=r"^a\.parquet has the columns 'Question', 'Question'"):
        results(tmp_path)


def test_alpacas_text_is_not_taken_for_a_caption(read):
    row = {"instruction": "q", "output": "a", "text": "### q ### a", "image": "1.png"}
    with pytest.raises(ShardError, match="fits the layouts prompt and caption"):
        read(row)
    assert spoken(read(row, layout="prompt")) == [[("user", 0, "q"), PLAIN[1]]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_several_captions_are_rejected_with_a_template_that_works(read, name):
    rows = [{"image": "1.png", "Caption": listed} for listed in (["a"], ["a", "b"])]
    one, several = read(*rows, name=name, caption_prompt="q")
    template = several.detail.partition("reply_template=")[2].strip("'")
    found = [one, *read(*rows, name=name, caption_prompt="q", reply_template=template)]
    assert spoken(found) == [[("user", 0, "q"), PLAIN[1]]] * 3


def test_messages_and_parts_that_lost_their_features_are_never_taught_as_json(read):
    parts = [json.dumps({"type": "text", "text": text}) for text in "qa"]
    assert spoken(read(said(parts[:1], parts[1:]))) == [PLAIN]
    whole = json.dumps([{"type": "image"}, {"type": "text", "text": "q"}])
    assert spoken(read(said(whole, "a", image="1.png"))) == ["invalid_message"]
    rows = [{"prompt": write([ASKED]), "completion": write([TOLD])} for write in (json.dumps, str)]
    assert spoken(read(*rows, name="a.parquet")) == [PLAIN, "invalid_message"]


@pytest.mark.parametrize(
    "reply",
    [json.dumps([ASKED, TOLD]), '[{"type": "text", "text": "a"}]', '{"x": 1, "x": 2}', "[" * 200],
    ids=["dialogue", "parts", "repeated key", "deep"],
)
def test_a_reply_in_json_is_text(read, reply):
    expected = [[PLAIN[0], ("assistant", reply)]]
    assert spoken(read({"prompt": "q", "completion": reply})) == expected
    assert spoken(read(said("q", reply))) == expected
