"""Users' text on its way to a terminal."""

import sys
import unicodedata

import pytest
import typer

from mm_assets.cli.bars import progress_bars
from mm_assets.cli.output import fail, print_table, reporting_errors, say, warn
from mm_assets.errors import SourceError, working_on
from mm_assets.wording import plain

FORGED, SHOWN = "a\u202egnp.exe\x1b[2J\u200b", r"a\u202egnp.exe\x1b[2J\u200b"
# Format characters that are drawn, or that shape the letters of a script.
SCRIPTS = ("JOINER", "ARABIC", "SYRIAC", "MONGOLIAN", "KAITHI", "EGYPTIAN", "SHORTHAND")


def test_every_control_and_format_character_is_escaped_unless_a_script_needs_it():
    for character in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp"):
            name = unicodedata.name(character, "")
            needed = any(word in name for word in SCRIPTS) or character in "\t\n"
            needed &= name not in ("ARABIC LETTER MARK", "WORD JOINER") and "SHAPING" not in name
            assert plain(character) == (character if needed else ascii(character)[1:-1]), name


@pytest.mark.parametrize(
    "text",
    [
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",  # Persian, with a non-joiner
        "\u0915\u094d\u200d\u0937",  # Devanagari, with a joiner
        "\U0001f469\u200d\u2764\ufe0f\u200d\U0001f468",  # a couple
        "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",  # Scotland
        "\u845b\U000e0100 \u05e9\u05dc\u05d5\u05dd",  # a variant of a kanji, and Hebrew
    ],
)
def test_real_scripts_and_emoji_are_left_alone(text):
    assert plain(text) == text


def test_text_that_is_hidden_behind_a_flag_is_shown():
    tags = "".join(chr(0xE0000 + ord(letter)) for letter in "hiddenwords\x7f")
    assert plain(f"\U0001f3f4{tags}")[1:].isascii()


def test_every_way_to_the_terminal_escapes(capsys):
    say(FORGED)
    warn(FORGED, FORGED)
    print_table([FORGED], [[FORGED]], [FORGED])
    with progress_bars() as progress:
        progress.say(FORGED)
    with pytest.raises(typer.Exit):
        fail(SourceError(FORGED), as_json=True)
    printed = "".join(capsys.readouterr())
    assert printed.count(SHOWN) == 8
    assert not set(printed) & set("\u202e\x1b\u200b")


def test_a_crash_names_its_shard_with_escapes():
    @reporting_errors
    def crash():
        with working_on(FORGED):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as crashed:
        crash()
    assert crashed.value.__notes__ == [f"At {SHOWN}."]
