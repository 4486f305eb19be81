import pytest

from mm_assets_tests.kit.chats import said
from mm_assets_tests.kit.validation import spoken

BARE, TWO = {"type": "image"}, ["1.png", "2.png"]


def text(words):
    return {"type": "text", "text": words}


def placed(row):
    """Each turn's parts, with a picture as its width."""
    images = row.conversation.images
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
    assert read(row)[0].conversation.warnings == ("unknown_placeholder:<Img>",)
    found = read(row, said("What is <image> in SVG?", "a"), image_placeholder="<Img>")
    assert placed(found[0])[0] == ["<b>a</b>", 1, "b", 2]
    assert spoken(found)[1][0] == ("user", "What is <image> in SVG?")
