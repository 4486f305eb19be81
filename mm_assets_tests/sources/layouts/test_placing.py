import pytest

from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.validation import spoken

BARE, TWO = {"type": "image"}, ["1.png", "2.png"]


def text(words):
    return {"type": "text", "text": words}


def placed(row):
    """Each turn's parts, with a picture as its width."""
    images = row.conversation.media
    return [
        [part if isinstance(part, str) else images[part].width for part in message.parts]
        for message in row.conversation.messages
    ]


@pytest.mark.parametrize(
    ("asked", "images", "expected"),
    [
        ("q", TWO, [1, 2, "q"]),
        ("", TWO, [1, 2]),
        ("a<image>b <image> c", TWO, ["a", 1, "b ", 2, " c"]),
        ("<image>\n<image>\r\nq", TWO, [1, 2, "q"]),
        ("q\n<image>", ["1.png"], ["q", 1]),
        ("a\n<image>\nb", ["1.png"], ["a\n", 1, "b"]),
        ("<image>\n\nq", ["1.png"], [1, "\nq"]),
        ("<image><image>", ["2.png", "2.png"], [2, 2]),
        ([BARE, text("q"), BARE], TWO, [1, "q", 2]),
        ([BARE | {"index": 1}, BARE | {"index": 0}, BARE | {"index": 1}], TWO, [2, 1, 2]),
        ([BARE | {"image": "3.png"}, BARE], ["1.png"], [3, 1]),
        ([text("q"), BARE | {"image": "3.png"}], ["3.png"], ["q", 3]),
        ([BARE, BARE, text("a<image>b<image>")], TWO, ["a", 1, "b", 2]),
    ],
)
def test_pictures_take_their_places(read, asked, images, expected):
    assert placed(read(said(asked, "a", images=images))[0]) == [expected, ["a"]]


def test_pictures_run_on_through_the_turns_and_without_places_follow_the_system(read):
    found = read(
        said("<image>q", "a", "r<image>", "b", images=TWO),
        said("q", "a", "r", "b", images=TWO, system="s"),
    )
    assert placed(found[0]) == [[1, "q"], ["a"], ["r", 2], ["b"]]
    assert placed(found[1]) == [["s"], [1, 2, "q"], ["a"], ["r"], ["b"]]


@pytest.mark.parametrize(
    ("asked", "images", "detail"),
    [
        ([BARE], TWO, "1 picture part, and 2 pictures"),
        ([BARE, BARE], ["1.png"], "2 picture parts, and 1 picture"),
        ([BARE], [], "1 picture part, and 0 pictures"),
        ([BARE | {"index": -1}], ["1.png"], "index is -1, and the row has 1 picture"),
        ([BARE | {"index": 1}], ["1.png"], "index is 1, and the row has 1 picture"),
        ([BARE, text("<image><image>")], ["1.png"], "2 <image> placeholders, and 1 picture"),
    ],
)
def test_a_difference_in_number_gives_both_counts(read, asked, images, detail):
    (row,) = read(said(asked, "a", images=images))
    assert row.reason == "placeholder_mismatch"
    assert row.detail.endswith(detail)


def test_another_placeholder_is_suggested_and_then_used(read):
    row = said("<b>a</b><Img>b<Img>", "a", images=TWO)
    (unknown,) = read(row)
    assert unknown.reason == "placeholder_mismatch"
    assert "image_placeholder=<Img>" in unknown.detail
    found = read(row, said("What is <image> in SVG?", "a"), image_placeholder="<Img>")
    assert placed(found[0])[0] == ["<b>a</b>", 1, "b", 2]
    assert spoken(found)[1][0] == ("user", "What is <image> in SVG?")


@pytest.mark.parametrize(
    "fields",
    [
        {"images": TWO},
        {"image": {"<image_01>": "2.png", "<image_00>": "1.png", "<image_02>": None}},
        {"image_2": "2.png", "image_1": "1.png", "image_3": None},
    ],
    ids=["list", "map", "columns"],
)
@pytest.mark.parametrize(
    "markers",
    [("<image1>", "<image2>"), ("<image 1>", "<image 2>"), ("<image_00>", "<image_01>")],
    ids=str,
)
def test_a_numbered_marker_takes_the_picture_of_its_number(read, fields, markers):
    first, second = markers
    (found,) = read(said(f"{second}\nq", "a", f"r{first} or {second}", "b", **fields))
    assert placed(found) == [[2, "q"], ["a"], ["r", 1, " or ", 2], ["b"]]


@pytest.mark.parametrize(
    "row",
    [
        said("<image1>", "a", images=TWO),
        said("<image1><image3>", "a", images=TWO),
        said("<image1>", "a"),
        said("<image1><image2>", "a", image_1="1.png", image_2=None, image_3="3.png"),
        said("<image><image>Is <image 2> red?", "a", images=TWO),
        said("<image1><image2>", "<image2> is red.", images=TWO),
        said("q", "<image1> is red.", image="1.png"),
        said("<ImageHere>q", "a"),
        said("<ImageHere>", "a", images=TWO),
        said("Look: <photo>.", "a", image="1.png"),
        said("<img>\nq", "a", image="1.png"),
        said([BARE | {"image": "3.png"}], "a", image="1.png"),
    ],
    ids=lambda row: str(row["messages"][0]["content"]),
)
def test_a_marker_that_finds_no_picture_is_never_left_as_text(read, row):
    assert spoken(read(row)) == ["placeholder_mismatch"]


@pytest.mark.parametrize("marker", ["<ImageHere>", "<image_placeholder>", "<IMG_CONTEXT>"])
def test_a_published_placeholder_needs_no_setting(read, marker):
    assert placed(read(said(f"a{marker}b", "c", image="1.png"))[0]) == [["a", 1, "b"], ["c"]]
    caption = read({"image": "1.png", "text": f"{marker} A cup."}, caption_prompt="q")
    assert placed(caption[0]) == [[1, "q"], ["A cup."]]


def test_an_img_tag_with_a_path_is_a_picture_and_html_is_text(read):
    html = '<img src="1.png"> and <img>alt</img>'
    found = read(
        said("Picture 1: <img>2.png</img>\nq", html),
        said("Which <img> tag, and which List<int>, is here?", html, image="1.png"),
    )
    assert placed(found[0]) == [["Picture 1: ", 2, "q"], [html]]
    assert placed(found[1]) == [[1, "Which <img> tag, and which List<int>, is here?"], [html]]


def test_with_a_history_each_round_gets_its_picture(read):
    row = {"history": [["p", "a"]], "query": "q", "response": "b"}
    each, one = read(row | {"images": TWO}, row | {"images": TWO[:1]})
    assert placed(each) == [[1, "p"], ["a"], [2, "q"], ["b"]]
    assert placed(one) == [[1, "p"], ["a"], ["q"], ["b"]]


def test_a_path_beside_parts_that_hold_their_pictures_is_checked_and_not_placed(read):
    parts = [BARE | {"image": name} for name in TWO]
    rows = [said(parts, "a", image_url="https://example.invalid/1"), said(parts, "a", img="3.png")]
    kept, other = read(*rows)
    assert (placed(kept), other.reason) == ([[1, 2], ["a"]], "unread_field")


def test_an_image_element_is_a_picture_in_a_question_and_text_in_a_reply(read):
    svg = "<svg><image></image></svg>"
    rows = [said(asked, svg, image="1.png") for asked in ("q", "<image>q", "<image>1.png</image>q")]
    assert list(map(placed, read(*rows))) == [[[1, "q"], [svg]]] * 3
    marker = "(<image>./</image>)"
    row = said(f"{marker}\nq", "a", image="1.png")
    assert spoken(read(row)) == ["placeholder_mismatch"]
    assert placed(read(row, image_placeholder=marker)[0]) == [[1, "q"], ["a"]]
