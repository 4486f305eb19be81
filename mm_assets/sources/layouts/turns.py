"""A message as fine-tuning tools write it, before its pictures have their places."""

import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Cell, type_name
from mm_assets.sources.layouts.base import as_json, as_text
from mm_assets.sources.layouts.cells import as_list, has_value, nested, objects, transposed, truth
from mm_assets.sources.layouts.tools import calls_of
from mm_assets.sources.pictures.values import HOLDERS, held_picture, is_frame

_CALL = "function_call"
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model"),
    "tool": ("tool", "observation", "tool_response", "function", "ipython"),
    _CALL: (_CALL, "tool_call"),
}
_ROLE_TAGS = {
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": _CALL,
}
TAGS = ("role_tag", "content_tag", *_ROLE_TAGS)
_SWITCHES = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_FOR_THE_TEMPLATE = ("tool_call_id", "name")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_HARMLESS = frozenset(
    (
        *("id", "uuid", "index", "turn", "turn_id", "type", "source", "model"),
        *("timestamp", "created_at", "lang", "language", "cache_control"),
        *("detail", "image_wh", "width", "height", "format", "mime_type", "media_type"),
    )
)
_MESSAGE_KEYS = {*_SWITCHES, *_FOR_THE_TEMPLATE, *_REASONING, "tool_calls", _CALL}
_TEXT_KEYS = ("text", "value", "content")
_PICTURE_KEYS = {*HOLDERS, "bytes", "data"}
TIMING = ("video_start", "video_end", "fps")
_CLIP_HOLDERS = ("video", "video_url", "video_path", "url", "path", "value", "source")
_CLIP_KEYS = {*_CLIP_HOLDERS, *TIMING, "bytes", "base64", "data"}
_SAMPLING_KEY = re.compile(r"(n|num_|min_|max_)frames|sample_fps")
_MEDIA_KEY = re.compile(r"(image|video|audio)(s|_url)?")
_SIZE_KEY = re.compile(r"(min|max|total)_pixels|resized_(height|width)")
_PICK = "pick the text with prompt_template or reply_template"
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|from|content)': ")


@dataclass(frozen=True)
class PicturePart:
    value: Any = None
    """None for a bare part, which takes one of the row's pictures."""
    index: int | None = None


@dataclass(frozen=True)
class ClipPart:
    value: Any = None
    """None for a bare part, which takes one of the row's clips."""
    index: int | None = None
    timing: Mapping[str, Any] = field(default_factory=dict)
    """Those of `TIMING` that it has."""


TurnPart = str | PicturePart | ClipPart


@dataclass(slots=True)
class Turn:
    role: str
    parts: list[TurnPart]
    taught: bool
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]


class TurnReader:
    """Messages and parts have closed lists of keys: any other key that has a value rejects."""

    def __init__(self, ignored: Callable[[str], bool], tags: Mapping[str, str]) -> None:
        """`tags` are those of LLaMA-Factory's `dataset_info.json`."""
        self._ignored = ignored
        self._roles = {name: role for role, names in _ROLE_NAMES.items() for name in names}
        self._roles |= {tags[t].strip().lower(): r for t, r in _ROLE_TAGS.items() if t in tags}
        self._role_keys = tuple(filter(None, (tags.get("role_tag"), "role", "from")))
        self._content_keys = tuple(filter(None, (tags.get("content_tag"), "content", "value")))
        self._plain_keys = {*self._role_keys, *self._content_keys}
        self._keys_differ = set(self._role_keys).isdisjoint(self._content_keys)
        self._keys = {*self._plain_keys, *_MESSAGE_KEYS, "images", "image", "videos", "video"}

    def turn(self, role: str, content: Any) -> Turn:
        if content is None and role == "user":
            # Or else the row's pictures would fill the turn, and hide that its question is lost.
            raise RowRejected("empty_text", "a turn of the user is missing, null or blank")
        if isinstance(content, list | dict):
            listed = map(_unspelled, content) if isinstance(content, list) else [content]
            parts = [self._part(role, one) for part in listed for one in _apart(part)]
        elif role == "user" and '"type"' in str(content) and _has_media(nested(content)):
            raise RowRejected("invalid_message", "a turn's parts are JSON text, not a list")
        else:
            parts = [self._part(role, content)]
        return Turn(role, parts, role == "assistant")

    def turns(self, value: Any, role: str) -> list[Turn]:
        """Of a field that holds messages, one message, or the content of a turn by `role`."""
        if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
            value = self._spelled(value, role)
        listed = value if isinstance(value, list) else [value]
        if self.are_messages(listed):
            return self.messages(listed)
        parts = [item for item in listed if isinstance(item, dict)]
        # Several annotators' answers look like this, and must not be joined.
        answers = role == "assistant" and all("text" in p and not p.get("type") for p in parts)
        if len(listed) > 1 and (answers or len(parts) < len(listed)):
            raise RowRejected(
                "invalid_text", f"the {role}'s text is a list of {len(listed)} values; {_PICK}"
            )
        return [self.turn(role, value)]

    def messages(self, value: Any) -> list[Turn]:
        turns: list[Turn] = []
        for message in objects(value, "messages"):
            if plain := self._plain(message):
                turns.append(plain)
                continue
            typed = as_text(self._one_of(message, self._role_keys), "a role")
            if (role := self._roles.get(typed.strip().lower())) is None:
                raise RowRejected("unknown_role", f"a message has the role {typed[:100]!r}")
            made = self._message(role, message)
            last = turns[-1] if turns and role == _CALL else None
            if last and (last.role, last.taught) == (made.role, made.taught):
                # ms-swift gives each call a message of its own, after its reply's text.
                calls = [*last.extra.get("tool_calls", ()), *made.extra["tool_calls"]]
                last.parts += made.parts
                last.extra = {**made.extra, **last.extra, "tool_calls": calls}
            else:
                turns.append(made)
        return turns

    def are_messages(self, value: Any, *, with_content: bool = False) -> bool:
        listed = value if isinstance(value, list) else [value]
        wanted = [self._role_keys, self._content_keys][: 1 + with_content]
        return bool(listed) and all(
            isinstance(item, dict) and item.keys() & names for item in listed for names in wanted
        )

    def picture(self, value: Any) -> Any:
        """What a part, or an item of a list of pictures, holds. None if it holds nothing."""
        waiting = [value]
        while waiting:
            if isinstance(holder := waiting.pop(), dict):
                self.require_known(holder, _PICTURE_KEYS, "a picture")
                waiting += [holder.get(key) for key in HOLDERS]
        return held_picture(value)

    def clip(self, value: Any, index: int | None = None) -> ClipPart:
        """Of a part, or of an item of a list of clips."""
        timing: dict[str, Any] = {}
        while isinstance(value, dict):
            self.require_known(value, _CLIP_KEYS, "a clip")
            own = (key for key in TIMING if has_value(value.get(key)) and not self._ignored(key))
            timing |= {key: value[key] for key in own}
            if any(value.get(key) for key in ("bytes", "base64", "data")):
                break
            value = next(filter(None, map(value.get, _CLIP_HOLDERS)), None)
        return ClipPart(held_picture(value), index, timing)

    def clips(self, value: Any) -> list[ClipPart]:
        """Of a field that holds a clip or several. A list of pictures is one clip."""
        listed = [] if truth(value) is False else as_list(transposed(nested(value)))
        if listed and all(map(is_frame, listed)):
            return [ClipPart(listed)]
        return list(map(self.clip, listed))

    def require_known(self, item: Mapping[str, Any], known: Set[str], what: str) -> None:
        for key, value in item.items():
            if key in known or key in _HARMLESS or not has_value(value) or self._ignored(key):
                continue
            if key.startswith(("video", "audio")):
                raise unsupported(f"{what} has {key[:100]!r}")
            raise _unread(what, key)

    def _spelled(self, text: str, role: str) -> Any:
        """Where a format has lists, a reply that spells a whole dialogue or parts is text."""
        is_cell = isinstance(text, Cell)
        value = nested(text) if is_cell or '"role"' in text or '"from"' in text else text
        sure = is_cell or role == "user"
        if sure and _PRINTED_MESSAGES.match(text):
            raise RowRejected("invalid_message", "a cell holds messages, but not as JSON")
        if self.are_messages(value, with_content=True):
            own = isinstance(value, list) and (sure or all(m.get("role") == role for m in value))
            return value if is_cell or own else text
        return value if is_cell and _are_parts(value) else text

    def _plain(self, message: dict[str, Any]) -> Turn | None:
        """The usual message, which is a role and a text and needs no closer look."""
        if len(message) != 2:
            return None
        (role_key, typed), (content_key, text) = message.items()
        if role_key not in self._role_keys or content_key not in self._content_keys:
            return None
        if not (type(typed) is type(text) is str) or '"type"' in text:
            return None
        if (role := self._roles.get(typed, _CALL)) == _CALL or not self._keys_differ:
            return None
        return Turn(role, [as_text(text, f"the {role}'s text")], role == "assistant")

    def _message(self, role: str, message: dict[str, Any]) -> Turn:
        content = self._one_of(message, self._content_keys)
        if not (plain := message.keys() <= self._plain_keys):
            self.require_known(message, self._keys, "a message")
        if role == _CALL:
            made = Turn("assistant", [], True, {"tool_calls": calls_of(content)})
        elif role == "tool" and isinstance(content, dict) and not content.keys() & {"type", "text"}:
            raise RowRejected("invalid_text", "a tool's result is a JSON object, not text")
        else:
            made = self.turn(role, content)
        if plain:
            return made
        if message.get("type") not in (None, "", "message", "text") and not self._ignored("type"):
            raise _unread("a message", "type")
        made.taught = made.taught and self._is_switched_on(message)
        made.extra |= {key: as_json(message[key]) for key in _FOR_THE_TEMPLATE if message.get(key)}
        if reasoning := self._one_of(message, _REASONING):
            made.extra["reasoning_content"] = as_text(reasoning, "the reasoning")
        if calls := nested(message.get("tool_calls")) or nested(message.get(_CALL)):
            made.extra["tool_calls"] = calls_of(calls)
        listed = as_list(self._one_of(message, ("images", "image")))
        own: list[TurnPart] = [PicturePart(self.picture(value)) for value in listed]
        if not (self._ignored("video") or self._ignored("videos")):
            own += self.clips(self._one_of(message, ("videos", "video")))
        made.parts[:0] = [part for part in own if part not in made.parts]
        return made

    def _is_switched_on(self, message: dict[str, Any]) -> bool:
        states = {key: truth(message[key]) for key in _SWITCHES if has_value(message.get(key))}
        if False in states.values():
            return False
        for key in (key for key, on in states.items() if not (on or self._ignored(key))):
            raise RowRejected(
                "unread_field",
                f"a message's {key!r} is neither 0 nor 1, and a turn is either taught or not; to "
                "teach it in full, list the key in ignore_fields",
            )
        return True

    def _one_of(self, item: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
        """The value under any of the names that one key goes by."""
        present = [key for key in keys if item.get(key) is not None]
        if len(present) > 1:
            filled = [key for key in present if item[key] not in ("", [])] or present
            for other in filled[1:]:
                if item[other] != item[filled[0]] and not self._ignored(other):
                    raise RowRejected(
                        "unread_field",
                        f"{other!r} differs from {filled[0]!r} beside it, and is not read; remove "
                        "one, or list it in ignore_fields",
                    )
            present = filled
        return item[present[0]] if present else None

    def _part(self, role: str, part: Any) -> TurnPart:
        what = f"the {role}'s text"
        if not isinstance(part, dict):
            return as_text(part, what)
        # Without a type, as Qwen writes them, a part's first key says what it is.
        keys = (key for key, value in part.items() if value is not None and key not in _HARMLESS)
        kind = str(part.get("type") or ("text" if part.get("text") else next(keys, "text")))
        if kind in ("text", "input_text", "output_text"):
            self.require_known(part, set(_TEXT_KEYS), "a text part")
            return as_text(self._one_of(part, _TEXT_KEYS), what)
        if "image" in kind or "video" in kind:
            index = as_json(part.get("index"))
            if not isinstance(index, int | None):
                raise RowRejected("invalid_message", f"a picture's index is a {type_name(index)}")
            if "video" in kind:
                return self.clip(part, index)
            return PicturePart(self.picture(part), index)
        if "audio" in kind:
            raise unsupported(f"a part is {kind[:100]!r}")
        if not part.get("type"):
            raise RowRejected("invalid_message", f"{what} has the key {kind[:100]!r}; {_PICK}")
        raise RowRejected("invalid_message", f"a part has the type {kind[:100]!r}")


def unsupported(what: str) -> RowRejected:
    return RowRejected(
        "unsupported_media",
        f"{what}, which is not read; sound never is, and a clip is read from the field video, "
        "videos or video_path, or from a part of type video",
    )


def _unread(what: str, key: str) -> RowRejected:
    way_out = (
        "list the key in ignore_fields, so that the model's processor sizes every picture"
        if _SIZE_KEY.fullmatch(key)
        else "choose frames with video_fps and video_max_frames, and list the key in ignore_fields"
        if _SAMPLING_KEY.fullmatch(key)
        else "if it does not change the row's meaning, list it in ignore_fields"
    )
    return RowRejected(
        "unread_field", f"{what} has the key {key[:100]!r}, which is not read; {way_out}"
    )


def _are_parts(value: Any) -> bool:
    listed = value if isinstance(value, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in listed]
    return bool(kinds) and all(kind in ("text", "image", "image_url", "video") for kind in kinds)


def _has_media(value: Any) -> bool:
    return _are_parts(value) and any(part["type"] != "text" for part in value)


def _unspelled(part: Any) -> Any:
    """A tool that drops the features of `datasets` leaves each `Json` part as its text."""
    value = nested(part) if isinstance(part, str) and '"type"' in part else part
    return value if _are_parts([value]) else part


def _apart(part: Any) -> Iterator[Any]:
    """A part with no type may hold a picture as well as a text. The picture comes first."""
    untyped = isinstance(part, dict) and not part.get("type") and part.get("text") is not None
    if untyped and (media := list(filter(_MEDIA_KEY.fullmatch, part))):
        yield from ({key: part[key]} for key in media if part[key])
        part = {key: value for key, value in part.items() if key not in media}
    yield part
