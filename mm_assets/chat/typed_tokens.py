"""Keeps a special token that a row holds from being taken for one that the template wrote.

Its first character is swapped for half a surrogate pair, which no valid text has, and swapped back
once the template's own tokens have been found.
"""

import re
from collections.abc import Collection
from typing import Any

from mm_assets.chat.vocabulary import Vocabulary

_FRAMING_NAME = re.compile(
    r"vision|image|img|video|audio|media|patch|row_\d"
    r"|system|user|assistant|observation|tool|im_(start|end|sep)|\b(eo[mst]|bos|pad|/?s)(_id)?\b"
    r"|(begin|start|end).?of.?(text|turn|sentence|utterance)",
    re.IGNORECASE,
)
_FRAMING_ROLE = re.compile(r"(bo|eo|so).|pad|unk|sep|cls|mask")
_WITHIN_A_REPLY = re.compile(r"[<\[]/?(think|tool_call)[>\]]", re.IGNORECASE)


def framing_tokens(vocabulary: Vocabulary, template: str) -> set[str]:
    """The special tokens that frame turns, sequences or media.

    Names count too, since a template may put a token together, and only a video may need one.
    """
    known = {*vocabulary.structural} | {
        token
        for name, token in vocabulary.named.items()
        if _FRAMING_ROLE.fullmatch(name.removesuffix("_token"))
        or _FRAMING_NAME.search(name)
        or name in template
    }
    return {
        token
        for token in vocabulary.controls
        if (token in known or token in template or _FRAMING_NAME.search(token))
        and not _WITHIN_A_REPLY.fullmatch(token)
    }


class TypedTokens:
    def __init__(self, stay_text: Collection[str]) -> None:
        tokens = sorted(stay_text)
        self._masks = {c: chr(0xD800 + n) for n, c in enumerate(sorted({t[0] for t in tokens}))}
        self._token = re.compile("|".join(map(re.escape, tokens)))
        self._starts = {token[:length] for token in tokens for length in range(1, len(token))}

    def occur_in(self, value: Any) -> bool:
        return self._token.search(str(value)) is not None

    def hide(self, value: Any) -> Any:
        """In a text, or in every text of a JSON value."""
        if isinstance(value, str):
            return self._hidden(value) if any(map(value.__contains__, self._masks)) else value
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def _hidden(self, text: str) -> str:
        text = self._token.sub(lambda token: self._masks[token[0][0]] + token[0][1:], text)
        # A template that moves pictures may join a token's two halves.
        for first, mask in self._masks.items():
            head, found, tail = text.rpartition(first)
            if found and first + tail.rstrip() in self._starts:
                text = head + mask + tail
        return text

    def reveal(self, text: str) -> str:
        for first, mask in self._masks.items():
            text = text.replace(mask, first)
        return text
