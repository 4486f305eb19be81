"""Tokenises a text word by word, from memory, where that gives the tokenizer's own ids.

A byte-level tokenizer first cuts a text by a pattern, and no token spans a cut. Each pattern below
cuts before every space that follows other than white space, and never looks across that place. So
a word has the same ids in any text. Looking them up is ten times as fast as the tokenizer, whose
time goes into the pattern and into tracking each byte's offset.
"""

import json
import re
from array import array
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer, models

_SEAM = re.compile(r" (?<=\S )")
_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "Qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{_SIGNS}{_SPACES}",
    "Llama 3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}{_SIGNS}{_SPACES}",
    "Qwen3.5": rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_SPACES}",
    "Tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}",
}
"""Besides GPT-2's, which the byte-level step has built in."""
_MOST_WORDS, _LONGEST_WORD = 2**18, 64


class Words:
    """Ids are the bytes of 32-bit integers."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._first = _Known(encode).__getitem__
        self._spaced = _Known(lambda word: encode(f" {word}")).__getitem__

    def ids(self, text: str) -> bytes:
        first, others = self.after_first(text)
        return self._first(first) + others

    def after_first(self, text: str) -> tuple[str, bytes]:
        """Its first word, and the ids of all that follows."""
        # Only the space itself is printable white space, and `split` is much the quicker.
        simple = text.isprintable() and "  " not in text
        words = text.split(" ") if simple else _SEAM.split(text)
        if not (first := words.pop(0)) and words:
            first = f" {words.pop(0)}"
        return first, b"".join(map(self._spaced, words))


class _Known(dict[str, bytes]):
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._encode(word)).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


def goes_by_words(tokenizer: Tokenizer) -> bool:
    """Anything that is not known to keep words apart counts against it."""
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    *splits, last = _steps(tokenizer.pre_tokenizer, "pretokenizers") or [{}]
    known = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PATTERNS.values()
    ]
    return (
        all(step["type"] == "NFC" for step in normalizers)
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and (splits[0] in known and not splits[1:] if splits else last["use_regex"])
        and (isinstance(tokenizer.model, models.BPE) and not tokenizer.model.dropout)
        and not any(
            " " in token.content or token.lstrip or token.rstrip or token.single_word
            for token in tokenizer.get_added_tokens_decoder().values()
        )
    )


def _steps(part: Any, name: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    saved = json.loads(part.__getstate__())
    return saved.get(name, [saved])
