"""Multiple choice, and the several answers that VQA sets give to one question."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Cell, ClassName, Number
from mm_assets.sources.layouts.base import ShardMisread, as_text
from mm_assets.sources.layouts.cells import as_number, nested, transposed

OPTION_COLUMN = re.compile(r"([A-Z])|(?i:(?:option|choice)[_ ]?([a-z]))")
_LETTERED = re.compile(r"\(?([A-Z])[.):]\s*(.+)", re.DOTALL)
_LETTERS = re.compile(r"[A-Z]((, ?| )?[A-Z])+")
_BRACKETED = re.compile(r"""\s*\[\s*['"{\d].*\]\s*""", re.DOTALL)
_WAY_OUT = "write the reply with reply_template"

Options = Mapping[str, str]
"""By letter."""


def options_of(value: Any) -> Options:
    """Of a list, or of an object by letter. Empty for an open question."""
    value = transposed(nested(value))
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if isinstance(value, list) and all(isinstance(one, dict) for one in value):
        value = {str(one.get("label")): one.get("text") for one in value}
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict) or not all(re.fullmatch("[A-Za-z]", key) for key in value):
        raise RowRejected(
            "invalid_text",
            "the options are neither a list of up to 26 texts nor an object by letter; write "
            "them with prompt_template, and the reply with reply_template",
        )
    options = {key.upper(): optional_text(value[key], "an option") for key in sorted(value)}
    options = {letter: text for letter, text in options.items() if text}
    own = [found for text in options.values() if (found := _LETTERED.fullmatch(text))]
    return {one[1]: one[2] for one in own} if [one[1] for one in own] == list(options) else options


def optional_text(value: Any, what: str) -> str:
    """Benchmarks that went through pandas have the text "nan" in their empty cells."""
    text = as_text(value, what).strip()
    return "" if text == "nan" else text


def further_lines(asked: str, hint: str, options: Options) -> list[str]:
    """The hint and the options, unless the question has them already."""
    squeezed = "".join(asked.split())
    listed = all(
        any(f"{letter}{mark}{''.join(text.split())}" in squeezed for mark in ".):")
        for letter, text in options.items()
    )
    lines = [] if listed else [f"{letter}. {text}" for letter, text in options.items()]
    return lines if hint in asked else [hint, *lines]


def letter_of(answer: Any, options: Options) -> str | None:
    """None if the answer names no option. Raises where it could name two."""
    text = as_text(answer, "the answer").strip()
    if isinstance(answer, ClassName):
        # Its name decides if that is an option. Digits may count from 1, unlike its number.
        named = text in options.values() or (not text.isdigit() and letter_of(text, options))
        return letter_of(text if named else Number(answer.number), options)
    meant = {letter for letter, option in options.items() if option == text}
    if index := re.fullmatch(r"(-?\d{1,18})(\.0)?", text):
        letter = ascii_uppercase[int(index[1])] if 0 <= int(index[1]) < 26 else ""
        # Digits in a text may be an index or an option's own words. A number is an index.
        meant = set() if isinstance(answer, Number) else meant
        meant |= {letter} & options.keys()
        if not meant:
            raise ShardMisread(
                "invalid_text",
                f"its answer is {text}, and its {len(options)} options count from 0. If this "
                "file counts from 1, its other answers are wrong too: set "
                """reply_template='{{ "ABCDEFGH"[answer | int - 1] }}'""",
            )
    meant |= {text} & options.keys()
    meant = meant or {
        letter
        for letter, option in options.items()
        if _bare(text) in (_bare(option), _bare(letter), _bare(f"{letter} {option}"))
    }
    if len(meant) > 1:
        raise RowRejected(
            "ambiguous_field",
            f"the answer {text[:100]!r} could be option {' or '.join(sorted(meant))}; {_WAY_OUT}",
        )
    several = _LETTERS.fullmatch(text) and set(re.findall("[A-Z]", text)) <= options.keys()
    return meant.pop() if meant else text if several else None


def one_answer(value: Any, *, may_be_spelled: bool, of_options: bool) -> Any:
    """The commonest of a list, and the first among equals. Any other value as it is.

    Text that reads as a list is one if `may_be_spelled`, and always in a format without lists.
    """
    spelled = may_be_spelled or isinstance(value, Cell)
    listed = nested(value) if spelled else value
    if isinstance(listed, dict) and listed.keys() & {"answer", "text"}:
        listed = transposed(listed)
    if not isinstance(listed, list):
        if isinstance(value, Cell) and _BRACKETED.fullmatch(value):
            raise RowRejected("invalid_text", f"the answer looks like a list; {_WAY_OUT}")
        return value
    if any(isinstance(one, dict) and one.keys() & {"type", "role", "from"} for one in listed):
        return value
    return _commonest([_answer_in(one) for one in listed], of_options)


def _commonest(answers: Sequence[Any], of_options: bool) -> Any:
    if any(isinstance(one, list | dict) for one in answers):
        raise RowRejected("invalid_text", f"the answer is a list of lists or objects; {_WAY_OUT}")
    texts = [as_text(one, "an answer").strip() for one in answers]
    if not (counts := Counter(filter(None, texts))):
        return None
    ((text, count),) = counts.most_common(1)
    numbers = all(isinstance(one, Number) for one in answers)
    coordinates = numbers and len(texts) in (2, 4) and 2 * count <= len(texts)
    if coordinates or (of_options and len(counts) > 1):
        what = "several options" if of_options else "a point or a box"
        raise RowRejected("invalid_text", f"the answer is a list that may be {what}; {_WAY_OUT}")
    return answers[texts.index(text)]


def _answer_in(item: Any) -> Any:
    return as_number(item.get("answer", item.get("text", item)) if isinstance(item, dict) else item)


def _bare(text: str) -> list[str]:
    """Without letter case, and the marks that go around an option's letter or end a sentence."""
    return re.sub(r"^\(?(\w)[.):](?!\d)|\.$", r"\1 ", text.casefold()).split()
