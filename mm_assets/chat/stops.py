"""Where a reply ends, under a template that closes its turns or one that leaves them open."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from mm_assets.chat.writer import STAND_IN, Turn, Writer, tool_exchange, turn
from mm_assets.errors import RowRejected


class Stops:
    def __init__(self, writer: Writer, frames: Iterable[str], own: Sequence[str]) -> None:
        """`frames` are the tokens that only a template can write. `own` stop the model."""
        self.frame = re.compile("|".join(map(re.escape, sorted(frames, key=len, reverse=True))))
        self._next = re.compile(rf"\s*({self.frame.pattern})")
        self._own = list(own)
        chat = [turn("user", "?"), turn("assistant", STAND_IN), turn("user", "?")]
        at_end, in_history = (
            self._leading(writer.write(some).partition(STAND_IN)[2]) for some in (chat[:2], chat)
        )
        self._closes = bool(at_end)
        both = [one for one, other in zip(at_end, in_history, strict=False) if one == other]
        self._stops = {*own, *both[-1:]}
        # What comes in the stop token's place once another turn follows: GLM's next role, say.
        self._followers = {"user": [] if both else in_history[:1], "tool": []}
        with suppress(RowRejected):
            called, answered = (writer.write(tool_exchange()[:count]) for count in (2, 3))
            if not self._closes:
                self._followers["tool"] = self._leading(answered[len(called.rstrip()) :])[:1]

    def cut(self, written: str, reply: Turn) -> tuple[str, str]:
        """A last reply as far as its stop token, and the token to add if it has none."""
        written = written.rstrip()
        trailing: list[re.Match[str]] = []
        for found in reversed(list(self.frame.finditer(written))):
            if written[found.end() : trailing[0].start() if trailing else None].strip():
                break
            trailing.insert(0, found)
        if stop := next((found for found in trailing if found[0] in self._stops), None):
            return written[: stop.end()], ""
        if trailing and self._closes:
            return written, ""
        if not self._own:
            raise RowRejected("template_drops_reply", "neither it nor the model has a stop token")
        followers = self._followers["tool" if "tool_calls" in reply else "user"]
        return written, next((one for one in followers if one in self._own), self._own[0])

    def end(self, whole: str, start: int, body: str, added: str) -> int:
        """Where a turn of `whole` ends, or -1. `body` and `added` are its `cut` as a last reply."""
        followers = [token for tokens in self._followers.values() for token in tokens]
        if added and followers:
            found = re.compile("|".join(map(re.escape, followers))).search(whole, start)
            return found.start() if found else len(whole.rstrip())
        marks = [body] if added else [self.frame.findall(body)[-1], *followers]
        found = re.compile("|".join(map(re.escape, marks))).search(whole, start)
        return found.end() if found else -1

    def following(self, whole: str, position: int) -> str:
        """A stop token that comes next anyway, with any space before it."""
        found = self._next.match(whole, position)
        return found[0] if found and found[1] in self._own else ""

    def _leading(self, text: str) -> list[str]:
        found = self._next.match(text)
        return [found[1], *self._leading(text[found.end() :])] if found else []
