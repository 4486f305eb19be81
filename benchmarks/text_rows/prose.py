"""Short chats of real prose: the sentences in the docstrings of the installed Python packages.

A short list of words would flatter the tokenizer, which remembers the words that it has seen.
These sentences also come again once all have been used, and from then on no word of a reply is new.
They are English, on one line, and every chat has one shape, so every row takes the quickest way.
"""

import json
import random
import re
import sysconfig
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n\s*\n")
_SENTENCE = re.compile(r"[A-Z][a-z]* [^<>]{20,300}[.?!]")
"""No `<image>` and the like, which the baseline takes for a token and we do not."""


def sentences(folder: Path | None) -> list[str]:
    """Each once. Of a folder's text files, or else of the docstrings."""
    found = (
        " ".join(piece.split()) for text in _texts(folder) for piece in _SENTENCE_END.split(text)
    )
    return [one for one in dict.fromkeys(found) if _SENTENCE.fullmatch(one)]


def write_chats(file: Path, count: int, prose: list[str]) -> None:
    """A sentence asks and two answer. A number keeps a question apart from its repeats."""
    draw = random.Random(0)
    questions = cycle(draw.sample(prose, len(prose)))
    with file.open("w") as lines:
        for number in range(count):
            asked, reply = f"{number}. {next(questions)}", " ".join(draw.choices(prose, k=2))
            turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
            lines.write(json.dumps({"messages": turns}) + "\n")


def _texts(folder: Path | None) -> Iterator[str]:
    if folder:
        yield from (path.read_text(errors="ignore") for path in sorted(folder.rglob("*.txt")))
        return
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        yield from _DOCSTRING.findall(path.read_text(errors="ignore"))
