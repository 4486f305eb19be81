"""The data model. A layout turns a row into a `Conversation`, and nothing later knows layouts."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from operator import itemgetter
from typing import Any, Literal, Self

from pydantic_core import to_json

from mm_assets.errors import RowRejected
from mm_assets.threads import lazy

IGNORED = -100
"""The label of a position that is not taught."""

ImageRole = Literal["observation", "generated_state"]
Part = str | int
"""A text, or an index into the conversation's media."""


@dataclass(eq=False)
class Stretch:
    """Bytes that are left where they lie, such as a clip within a tar."""

    fetch: Callable[[int, int], bytes]
    """From a start up to an end. Any thread may call it, at any time."""
    start: int
    size: int
    known_sha256: str | None = None

    def sha256(self) -> str:
        if self.known_sha256 is None:
            digest, end = hashlib.sha256(), self.start + self.size
            for start in range(self.start, end, 2**20):
                digest.update(self.fetch(start, min(start + 2**20, end)))
            self.known_sha256 = digest.hexdigest()
        return self.known_sha256

    def __repr__(self) -> str:
        """A row's digest is of its `repr`, and must follow these bytes wherever they lie."""
        return self.sha256()


MediaContent = bytes | Stretch | str | RowRejected
"""The bytes, a path as it was typed, or the reason why there is neither."""
Frames = tuple[MediaContent, ...]
"""A clip that is a list of pictures."""

# Made once, since `json.dumps` makes an encoder for each call that has an option.
compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode
_with_digests = json.JSONEncoder(
    check_circular=False,
    default=lambda v: hashlib.sha256(v).hexdigest() if isinstance(v, bytes) else str(v),
).encode


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    """No text is empty, and no two texts are neighbours."""
    taught: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Further fields for the chat template, such as `tool_calls`."""
    clips: tuple[int, ...] = ()
    """Those of its media that are clips."""

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def media(self) -> list[int]:
        return [part for part in self.parts if isinstance(part, int)]

    def as_chat(self) -> dict[str, Any]:
        """In transformers' chat format."""
        content = [
            {"type": "text", "text": p}
            if isinstance(p, str)
            else {"type": "video" if p in self.clips else "image", "index": p}
            for p in self.parts
        ]
        return {"role": self.role, "content": content, "taught": self.taught, **self.extra}

    @classmethod
    def from_chat(cls, chat: Mapping[str, Any]) -> Self:
        content = chat["content"]
        if len(chat) == 3 and len(content) == 1 and "text" in content[0]:  # As most are.
            return cls(chat["role"], (content[0]["text"],), chat["taught"], {})
        parts = tuple(part.get("text", part.get("index")) for part in content)
        extra = {k: v for k, v in chat.items() if k not in ("role", "content", "taught")}
        clips = tuple(part["index"] for part in content if part["type"] == "video")
        return cls(chat["role"], parts, chat["taught"], extra, clips)


@dataclass(frozen=True)
class Media:
    """One use of a picture, or of a clip.

    A layout gives its kind, its content and any range. Validation swaps the content for facts.
    """

    key: str
    """Its name within the row."""
    content: MediaContent | Frames | None = None
    _: KW_ONLY
    kind: str = "image"
    start: float | None = None
    end: float | None = None
    """The range of the file that is meant, in seconds. None is the file's own start or end."""
    sha256: str = ""
    """Of the whole file."""
    width: int = 0
    height: int = 0
    """Width and height after decoding, so after any rotation."""
    frames: int = 1
    fps: float | None = None
    """Frame i of the range is at i / fps. A layout gives only the rate of a list of frames."""
    pixels_sha256: str | None = None
    """Of the decoded pixels. In format 1, only observations have it."""
    sketch: str | None = None
    """For finding near-copies. Format 1 has none."""
    frame_ids: str = ""
    """Of a list of frames: the digests of each one's file and pixels, parted by spaces."""
    generated: bool = False
    """Whether it is in a taught turn."""

    @property
    def content_id(self) -> str:
        """Two ranges of one file are different media."""
        return self.with_range(self.sha256)

    @property
    def seconds(self) -> float:
        """How long a clip's range lasts."""
        return self.frames / self.fps if self.fps else 0.0

    def with_range(self, digest: str) -> str:
        if self.start is None and self.end is None:
            return digest
        return _digest([digest, self.start, self.end])


@dataclass(frozen=True)
class Request:
    """What an encoder is asked for. With the encoder's contract, its key decides the features."""

    kind: str
    input_digest: str
    parameters: Mapping[str, Any]
    """All that decides what the encoder sees of the input, as JSON. Their order counts."""
    grid: tuple[int, int, int]
    """Frames or tiles, then patches down and across."""
    positions: int
    """That the features fill in a sequence."""

    @lazy
    def key(self) -> str:
        return _digest([self.input_digest, *self.parameters.values(), self.grid])

    def stored(self) -> dict[str, Any]:
        """As a row of the table `requests`."""
        return {
            "key": self.key,
            "kind": self.kind,
            "input_digest": self.input_digest,
            "parameters": compact_json(self.parameters),
            "grid": list(self.grid),
            "positions": self.positions,
        }

    @classmethod
    def from_stored(cls, row: Mapping[str, Any]) -> Self:
        parameters, grid = json.loads(row["parameters"]), tuple(row["grid"])
        return cls(row["kind"], row["input_digest"], parameters, grid, row["positions"])


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    media: tuple[Media, ...] = ()
    """In the order in which the messages show them. In a sample, as its template writes them."""
    rejected: tuple[Message, ...] = ()
    """The other reply of a preference pair. It replaces all from the first taught turn on."""
    tools: Sequence[Any] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    reply_apart: bool = False
    """Tokenise the last turn apart from its prompt, and teach it to the template's very end."""
    warnings: tuple[str, ...] = ()
    """Their kinds. They are counted for the partition, and not stored."""

    @lazy
    def image_roles(self) -> list[ImageRole]:
        return [
            "generated_state" if message.taught else "observation"
            for message in self.messages
            for _ in message.media
        ]

    @property
    def rejected_side(self) -> tuple[Message, ...]:
        reply = next(number for number, message in enumerate(self.messages) if message.taught)
        return (*self.messages[:reply], *self.rejected)

    @lazy
    def content_id(self) -> str:
        """Of the conversation alone, so it is the same in any layout, file or dataset."""
        return self._id([one.content_id for one in self.media])

    @property
    def pixels_id(self) -> str:
        """The same, whichever way its pictures are saved."""
        if not self.media:
            return self.content_id
        return self._id([m.pixels_sha256 and m.with_range(m.pixels_sha256) for m in self.media])

    def _id(self, pictures: Sequence[str | None]) -> str:
        def spelled(message: Message) -> list[Any]:
            parts = [p if isinstance(p, str) else [pictures[p]] for p in message.parts]
            return [message.role, parts, message.taught, message.extra]

        whole = [list(map(spelled, self.messages)), list(map(spelled, self.rejected)), self.tools]
        if not (self.tools or self.rejected or any(one.extra for one in self.messages)):
            # Of lists, truth values and ASCII below DEL, it writes the same bytes, and sooner.
            data = to_json(whole)
            if data.isascii() and b"\x7f" not in data:
                return hashlib.sha256(data).hexdigest()
        return _digest(whole)

    @lazy
    def prompt_ids(self) -> tuple[str, str]:
        """Of the first user turn with its media, and of their whole files alone if it has any."""
        return self.scoped_prompt_ids("", None)

    def scoped_prompt_ids(self, scope: str, wording: str | None) -> tuple[str, str]:
        first = next(message for message in self.messages if message.role == "user")
        media = [self.media[index] for index in first.media]
        words = " ".join((wording or " ".join(first.texts)).split()).casefold()

        def digest(text: str, *ids: str) -> str:
            parts = [scope.encode(), text.encode(), *map(bytes.fromhex, ids)]
            return hashlib.sha256(b"\0".join(parts)).hexdigest()

        if not media:
            return (digest(words),) * 2
        whole = digest(words, *[one.content_id for one in media])
        return whole, digest("", *[one.sha256 for one in media])

    def renumbered(self, order: Sequence[int]) -> Self:
        """The same conversation, with its media listed in the order of these numbers."""

        def of(message: Message) -> Message:
            parts = tuple(p if isinstance(p, str) else order.index(p) for p in message.parts)
            return replace(message, parts=parts, clips=tuple(map(order.index, message.clips)))

        media = tuple(self.media[number] for number in order)
        return replace(self, messages=tuple(map(of, self.messages)), media=media)

    def as_json(self) -> dict[str, Any]:
        """All but the media and the warnings."""
        return {
            "messages": [message.as_chat() for message in self.messages],
            "rejected_messages": [message.as_chat() for message in self.rejected],
            "tools": list(self.tools),
            "metadata": self.metadata,
            "reply_apart": self.reply_apart,
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any], media: Iterable[Media]) -> Self:
        return cls(
            tuple(map(Message.from_chat, value["messages"])),
            tuple(media),
            tuple(map(Message.from_chat, value["rejected_messages"])),
            value["tools"],
            value["metadata"],
            value["reply_apart"],
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()


def fields_id(fields: Mapping[str, Any], pictures: Iterable[str]) -> str:
    """Of a row as it was written, and its pictures' digests. No setting rewords that."""
    text = _with_digests([sorted(fields.items(), key=itemgetter(0)), list(pictures)])
    return hashlib.sha256(text.encode()).hexdigest()


def joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """With empty texts left out, and neighbouring texts made one."""
    result: list[Part] = []
    for part in parts:
        if isinstance(part, str) and result and isinstance(result[-1], str):
            result[-1] += part
        elif part != "":
            result.append(part)
    return tuple(result)
