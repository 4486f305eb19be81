"""Rejects a row of which a chat template leaves something out."""

import re
from collections.abc import Mapping

from mm_assets.chat.writer import Chat, Turn, text_of
from mm_assets.errors import RowRejected

_WORD = re.compile(r"[^\W_]+")


def require_reply(written: str, reply: Turn, number: int) -> None:
    if not (
        _holds(written, reply.get("reasoning_content", "")) and _holds(written, thought(reply))
    ):
        raise RowRejected("template_drops_reasoning", f"it leaves out turn {number}'s reasoning")
    if not all(_holds(written, text.rpartition("</think>")[2]) for text in _texts(reply)):
        raise RowRejected("template_drops_reply", f"it leaves out turn {number}'s text")
    functions = (call.get("function") for call in reply.get("tool_calls", ()))
    names = (str(one.get("name", "")) for one in functions if isinstance(one, dict))
    if not _holds(written, " ".join(names)):
        raise RowRejected("template_drops_reply", f"it leaves out turn {number}'s tool calls")


def require_prompts(written: str, chat: Chat) -> None:
    """An earlier reply that is not taught may be shortened, as it is at inference."""
    for number, message in enumerate(chat):
        role = message["role"]
        if role != "assistant" and not all(_holds(written, text) for text in _texts(message)):
            lost = f"it leaves out text of turn {number}, the {role}'s"
            raise RowRejected("template_alters_text", lost)


def require_media(written: str, placeholders: Mapping[str, bool], are_clips: list[bool]) -> None:
    for placeholder, of_clip in placeholders.items():
        if (found := written.count(placeholder)) != (count := are_clips.count(of_clip)):
            lost = f"it writes {found} of {count} {'clips' if of_clip else 'pictures'}"
            raise RowRejected("template_drops_picture", lost)


def thought(reply: Turn) -> str:
    """Reasoning that is typed in a reply's own text."""
    return text_of(reply).rpartition("</think>")[0].replace("<think>", "").strip()


def _texts(message: Turn) -> list[str]:
    return [part["text"] for part in message["content"] if "text" in part]


def _holds(written: str, text: str) -> bool:
    """Whether a text is there, though it may be trimmed, spaced or escaped otherwise."""
    if text.strip() in written:
        return True
    position, words = 0, _WORD.findall(text)
    for word in words:
        if (position := written.find(word, position)) < 0:
            return False
        position += len(word)
    return bool(words)
