"""What the layouts of ordinary fine-tuning data share: all that follows once a row has turns."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

from mm_assets.conversation import Conversation, Media, Message, joined
from mm_assets.errors import RowRejected
from mm_assets.settings import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.base import Field, Layout, as_text, per_names, plain_name, snake_name
from mm_assets.sources.layouts.cells import as_list, has_value, truth
from mm_assets.sources.layouts.clips import VIDEOS, clip_media, place_clips, require_same_rate
from mm_assets.sources.layouts.placing import Pictures, place
from mm_assets.sources.layouts.tools import tools_of
from mm_assets.sources.layouts.turns import (
    TIMING,
    ClipPart,
    PicturePart,
    Turn,
    TurnReader,
    unsupported,
)
from mm_assets.sources.layouts.unread import require_all_read, suspicion
from mm_assets.sources.pictures.values import (
    content_in,
    is_clip_name,
    is_picture_name,
    picture_content,
)

if TYPE_CHECKING:
    from mm_assets.sources.layouts.templates import FieldTemplate

IMAGES = ("images", "image", "jpg", "jpeg", "png", "webp")
EMBEDDED = ("image_bytes", "decoded_image")
FILE_NAME = ("file_name", "file_names")
SYSTEM = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
AUDIO = ("audio", "audios")
REASONING = ("reasoning_content",)
LABEL = ("label",)
KTO_TAG = ("kto_tag",)
SHARED = (IMAGES, EMBEDDED, SYSTEM, TOOLS, VIDEOS, AUDIO, REASONING)
TEMPLATES = {"user": "prompt_template", "assistant": "reply_template"}
REPLACED = "replaced by a template"

_NUMBERED_NAME = re.compile(r"(?:(?:image|img)_?)?(\d{1,4})")
# Where a row has none of `IMAGES`, the first of these that names a field of it.
_OTHER_PICTURE_NAMES = (
    r"(image|img)_?\d{1,4}",
    r"(image|img)_?(path|file|file_?name|base64|b64)s?|imgs?",
    r"(image|img)_?(url|uri|link)s?",
)
_BOX_MARKERS = ("<bbox>", "<ref-object>")
_RANGE = "unread_clip_range"
_RANGE_NAME = re.compile(
    r"((clip|segment|time)_)?(?P<side>start|end)(_(time|s|secs?|seconds|frame))?"
)


class ChatLayout(Layout):
    consulted: ClassVar[tuple[Field, ...]] = (KTO_TAG,)
    """Fields that it reads besides `fields`. They stay metadata too."""
    sides: ClassVar[Mapping[str, Field]] = {}
    """By role, the field that a template stands in for."""

    def __init__(
        self, settings: Settings, tags: Mapping[str, str] | None = None, held_out: bool = False
    ) -> None:
        super().__init__(settings, tags, held_out)
        self.reader = TurnReader(self.ignored, self.tags)
        self.templates = _templates(settings)
        """By the role whose last turn each writes."""

    def roles(self, names: tuple[str, ...]) -> dict[str, str]:
        roles = self.own_roles(names)
        for template in self.templates.values():
            for name in template.names.intersection(names):
                own = roles.get(name, REPLACED)
                roles[name] = template.setting if own == REPLACED else f"{own}, {template.setting}"
        return {name: roles[name] for name in names if name in roles}

    def uses(self, names: tuple[str, ...]) -> dict[str, str]:
        suspected = {name: suspicion(name) for name in self._not_read(names)}
        unread = {
            name: f"not read, and named like {what}" for name, what in suspected.items() if what
        }
        return super().uses(names) | unread

    def own_roles(self, names: tuple[str, ...]) -> dict[str, str]:
        """Apart from what templates read."""
        roles = {n: f[0] for f in (*self.consulted, *self.fields) for n in self.find(names, f)}
        if self.find(names, VIDEOS):
            roles |= {name: key for key in TIMING for name in self.find(names, (key,))}
        for field in (self.sides[role] for role in self.templates if role in self.sides):
            roles |= dict.fromkeys(self.find(names, field), REPLACED)
        if not self.find(names, IMAGES + EMBEDDED):
            pictures = self.other_pictures(names) or self.find(names, FILE_NAME)
            roles |= dict.fromkeys(pictures, IMAGES[0])
        return roles

    def picture_fields(self, names: tuple[str, ...]) -> list[str]:
        listed = self.listing_fields(names)
        return listed or [name for name in names if name not in self.unused(names)]

    def may_show_pictures(self, record: Record, spelled: str) -> bool:
        """Within a turn a key, a type or a tag says so, though JSON in a cell may escape that."""
        if self.templates or self.listing_fields(record.names):
            return True
        return "image" in spelled or "video" in spelled or "<img>" in spelled or "\\u" in spelled

    def written(self, record: Record) -> Mapping[str, Any]:
        """A row that only templates can read has no fields that stand for it."""
        own = not self.templates or Layout.fits(self, record.names)
        written = self.shown(record) if own else record.fields
        if self.find(record.names, VIDEOS) and (cut := self.find(record.names, TIMING[:2])):
            return {**written, **{name: record.fields[name] for name in cut}}
        return written

    def agree(self, one: Any, other: Any, what: str) -> bool:
        """`Dataset.map` leaves an `image` beside the list of `images` that it makes of it."""
        if (same := super().agree(one, other, what)) or what not in (IMAGES[0], VIDEOS[0]):
            return same
        ours, theirs = as_list(one), as_list(other)
        if what == IMAGES[0] and ours != theirs:  # A fault equals no other.
            ours, theirs = list(map(picture_content, ours)), list(map(picture_content, theirs))
        return ours == theirs

    def pictures(self, record: Record, turns: Sequence[Turn] = ()) -> Pictures:
        """Embedded bytes outrank paths. A `file_name` counts only if it names a picture.

        Where the turns hold their own pictures, a path or an address says where those came from.
        """
        listed = as_list(self.get(record, EMBEDDED) or self.get(record, IMAGES))
        others = {name: record.fields[name] for name in self.other_pictures(record.names)}
        files = as_list(self.get(record, FILE_NAME))
        if by_number(others):
            listed = [others]
        elif not listed and any(
            isinstance(part, PicturePart) and part.value for one in turns for part in one.parts
        ):
            return {}
        elif others:
            listed = as_list(self.agreed(record, list(others), IMAGES[0]))
        if not listed and all(isinstance(name, str) and is_picture_name(name) for name in files):
            listed = files
        numbered = by_number(listed[0]) if len(listed) == 1 else None
        values = dict(enumerate(listed, 1)) if numbered is None else numbered
        return {n: self.reader.picture(value) for n, value in values.items()}

    def clips(self, record: Record, turns: Sequence[Turn] = ()) -> list[ClipPart]:
        """A `file_name` counts only if it names a clip, in a row that shows nothing else."""
        if (listed := self.get(record, VIDEOS)) and (clips := self.reader.clips(listed)):
            return clips
        named = self.get(record, FILE_NAME)
        if not (isinstance(named, str) and is_clip_name(named)) or self.pictures(record, turns):
            return []
        return [ClipPart(named)] if all(one.parts == one.texts for one in turns) else []

    def media(self, record: Record, number: int, part: PicturePart | ClipPart) -> Media:
        if isinstance(part, PicturePart):
            return Media(f"image_{number}", content_in(record.members, part.value))
        timing = {key: self.get(record, (key,)) for key in TIMING}
        clip = clip_media(f"video_{number}", part, timing, record.members)
        require_same_rate(part, clip.content, self.settings.video_fps)
        return clip

    def conversation(
        self,
        record: Record,
        turns: Sequence[Turn],
        rejected: Sequence[Turn] = (),
        *,
        by_round: bool = False,
        kept: Sequence[str] = (),
    ) -> Conversation:
        """`kept` names fields that are read, and are metadata too."""
        prompt = None if rejected else self._unanswered(turns)
        if prompt is not None:
            conversation = self._in_full(record, prompt, (), by_round, kept, teaches=False)
        elif not rejected and (plain := self._plain_messages(record, turns)):
            conversation = Conversation(plain, tools=[], metadata=self.metadata(record, kept))
        else:
            conversation = self._in_full(record, turns, rejected, by_round, kept)
        if unread := self._unread(record.names):
            require_all_read(record, unread, conversation)
            if self._has_unread_range(record, conversation):
                conversation = replace(conversation, warnings=(*conversation.warnings, _RANGE))
        if "objects" in record.fields and has_value(record.fields["objects"]):
            _refuse_box_markers(conversation.messages)
        return conversation

    def _unanswered(self, turns: Sequence[Turn]) -> list[Turn] | None:
        """The turns of a row that may lack its reply, and does. None for any other row."""
        if not turns or (self.has_replies and not self.held_out):
            return None
        if turns[-1].role == "assistant" and _is_blank(turns[-1]):
            turns = turns[:-1]
        elif self.has_replies and any(one.role == "assistant" and one.taught for one in turns):
            return None
        if turns and turns[-1].role == "assistant":
            if self.has_replies:
                return None
            raise RowRejected("invalid_message", "its prompt ends with the assistant's turn")
        return [replace(one, taught=False) for one in turns]

    def _has_unread_range(self, record: Record, conversation: Conversation) -> bool:
        """Each end counts by itself, since `columns` may name only one."""
        clips = [one for one in conversation.media if one.kind == "video"]
        return bool(clips) and any(
            (named := _RANGE_NAME.fullmatch(snake_name(name)))
            and has_value(record.fields[name])
            and not has_value(self.get(record, (f"video_{named['side']}",)))
            and any(getattr(one, named["side"]) is None for one in clips)
            for name in self._not_read(record.names)
        )

    def _plain_messages(self, record: Record, turns: Sequence[Turn]) -> tuple[Message, ...]:
        """What `_in_full` gives a row that has nothing but words to read. Else none."""
        if not self._has_only_turns(record.names):
            return ()
        messages, characters, asks, teaches = [], 0, False, False
        placeholder = self.settings.image_placeholder
        for one in turns:
            text = one.parts[0] if len(one.parts) == 1 and not one.extra else None
            if not isinstance(text, str) or "<" in text or placeholder in text or not text.strip():
                return ()
            messages.append(Message(one.role, (text,), one.taught, one.extra))
            characters += len(text)
            asks, teaches = asks or one.role == "user", teaches or one.taught
        fits = characters <= self.settings.max_text_characters
        return tuple(messages) if asks and teaches and fits else ()

    @per_names
    def _has_only_turns(self, names: tuple[str, ...]) -> bool:
        others = any(self.find(names, field) for field in (*SHARED, KTO_TAG))
        return not (others or self.listing_fields(names) or self.settings.taught_turns == "last")

    def _in_full(
        self,
        record: Record,
        turns: Sequence[Turn],
        rejected: Sequence[Turn],
        by_round: bool,
        kept: Sequence[str],
        teaches: bool = True,
    ) -> Conversation:
        for name in self.find(record.names, AUDIO):
            if has_value(media := record.fields[name]) and truth(media) is not False:
                raise unsupported(f"it has {name!r}")
        if not any(one.role == "user" for one in turns):
            raise RowRejected("invalid_message", "no message is the user's")
        self._refuse_bad_tag(record)
        first = turns[0]
        if first.role != "system" or not any(str(part).strip() for part in first.parts):
            system = self.get(record, SYSTEM)
            turns = turns if system is None else [self.reader.turn("system", system), *turns]
        pictures, placeholder = self.pictures(record, turns), self.settings.image_placeholder
        clips = self.clips(record, turns)
        turns = place_clips(turns, rejected, clips, None if pictures else placeholder)
        turns = place(turns, pictures, placeholder, self.ignored, by_round)
        values = [p for one in turns for p in one.parts if not isinstance(p, str)]
        messages, other = list(_messages(turns)), list(_messages(rejected))
        taught = [number for number, message in enumerate(messages) if message.taught]
        if teaches and not taught:
            raise RowRejected("nothing_to_learn", "no assistant's turn is taught")
        if other and any(message.media for message in (*messages[taught[0] :], *other)):
            raise RowRejected("invalid_message", "a reply of a preference pair holds a picture")
        if taught and (reasoning := as_text(self.get(record, REASONING), "the reasoning").strip()):
            last = messages[taught[-1]]
            messages[taught[-1]] = replace(last, extra={REASONING[0]: reasoning, **last.extra})
        if self.settings.taught_turns == "last" and taught and not other:
            messages = [replace(m, taught=n == taught[-1]) for n, m in enumerate(messages)]
        tools = tools_of(self.get(record, TOOLS))
        structured = [tools, *(message.extra for message in (*messages, *other))]
        characters = sum(len(text) for message in (*messages, *other) for text in message.texts)
        self.require_size(
            characters + sum(len(json.dumps(s)) for s in structured if s), len(values)
        )
        return Conversation(
            tuple(messages),
            tuple(self.media(record, n, part) for n, part in enumerate(values)),
            tuple(other),
            tools,
            self.metadata(record, kept),
            warnings=() if taught or self.settings.layout == "prompt_only" else ("no_reply",),
        )

    def text_of(self, record: Record, role: str) -> Any:
        """What the role's template writes, or else its field."""
        template = self.templates.get(role)
        return self._filled(role, record) if template else self.get(record, self.sides[role])

    def _filled(self, role: str, record: Record) -> str:
        """A held-out row has no reply if it has none of the fields that one is written from."""
        template = self.templates[role]
        may_lack = self.held_out and role == "assistant" and template.names - {"row"}
        if may_lack and not any(has_value(record.fields.get(name)) for name in template.names):
            return ""
        return template.render(record)

    def reworded(self, record: Record, turns: Sequence[Turn]) -> list[Turn]:
        """Each template replaces the text of its role's last turn."""
        turns = list(turns)
        for role in self.templates:
            if role == "assistant" and turns and turns[-1].role != role:
                turns.append(Turn(role, [], True))
            for last in [n for n, one in enumerate(turns) if one.role == role][-1:]:
                pictures = [part for part in turns[last].parts if not isinstance(part, str)]
                turns[last] = replace(turns[last], parts=[*pictures, self._filled(role, record)])
        return turns

    def refuse_undesirable(self, record: Record) -> None:
        """Unpaired preference data marks a bad reply so."""
        if not self.find(record.names, LABEL):
            return
        worded = {name for template in self.templates.values() for name in template.names}
        labels = (record.fields[n] for n in self.find(record.names, LABEL) if n not in worded)
        if any(str(label).lower() == "false" for label in labels):
            raise RowRejected(
                "nothing_to_learn",
                "its label is false, which marks a reply to avoid; list label in ignore_fields "
                "if it means something else",
            )

    def _refuse_bad_tag(self, record: Record) -> None:
        for name in self.find(record.names, KTO_TAG):
            if has_value(tag := record.fields[name]) and not truth(tag):
                raise RowRejected(
                    "nothing_to_learn", f"its {name!r} is not true, which marks a reply to avoid"
                )

    @per_names
    def listing_fields(self, names: tuple[str, ...]) -> list[str]:
        listed = self.find(names, EMBEDDED) + self.find(names, IMAGES) + self.find(names, FILE_NAME)
        return listed + self.other_pictures(names) + self.find(names, VIDEOS)

    @per_names
    def other_pictures(self, names: tuple[str, ...]) -> list[str]:
        if self.find(names, IMAGES + EMBEDDED):
            return []
        # Beside a file's name, an address says only where the picture came from.
        patterns = _OTHER_PICTURE_NAMES[: 2 if self.find(names, FILE_NAME) else 3]
        free = self.free(names)
        found = ([name for name in free if re.fullmatch(p, snake_name(name))] for p in patterns)
        return next(filter(None, found), [])

    @per_names
    def unused(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in super().unused(names) if name not in self.other_pictures(names)]

    def _not_read(self, names: tuple[str, ...]) -> list[str]:
        read = set(self.roles(names))
        # Where `columns` has chosen among a field's names, the others are meant to be left.
        settled = {key for field in self.fields if self.chosen.keys() & field for key in field}
        left = (name for name in names if name not in read and plain_name(name) not in settled)
        return [name for name in left if not self.ignored(name)]

    @per_names
    def _unread(self, names: tuple[str, ...]) -> list[str]:
        """Whether a path beside the turns is read depends on the row, so it is checked too."""
        others = self.other_pictures(names)
        paths = self.find(names, FILE_NAME) + (
            [] if by_number(dict.fromkeys(others, 1)) else others
        )
        return list(dict.fromkeys([*self._not_read(names), *paths]))


def _templates(settings: Settings) -> dict[str, "FieldTemplate"]:
    sources = {role: name for role, name in TEMPLATES.items() if getattr(settings, name)}
    if not sources:
        return {}
    # Imported late, since most plans have no use for Jinja.
    from mm_assets.sources.layouts.templates import FieldTemplate

    return {role: FieldTemplate(name, settings) for role, name in sources.items()}


def by_number(value: Any) -> Pictures | None:
    """Of an object whose keys are such as `image_1` or `<image_00>`. None for any other value."""
    if not isinstance(value, dict):
        return None
    found = (_NUMBERED_NAME.fullmatch(snake_name(key)) for key in value)
    keys = {int(number[1]): key for number, key in zip(found, value, strict=True) if number}
    if not keys or len(keys) < len(value):
        return None
    return {
        number: value[keys[number]] for number in sorted(keys) if has_value(value[keys[number]])
    }


def _is_blank(turn: Turn) -> bool:
    return not turn.extra and all(isinstance(p, str) and not p.strip() for p in turn.parts)


def _refuse_box_markers(messages: Sequence[Message]) -> None:
    """ms-swift fills them from `objects`, in a notation that depends on the model."""
    for text in (text for message in messages for text in message.texts):
        for marker in (one for one in _BOX_MARKERS if one in text and f"</{one[1:]}" not in text):
            raise RowRejected(
                "unread_field",
                f"{marker} stands for a value of the field 'objects'; write those values into "
                "the turns with prompt_template and reply_template",
            )


def _messages(turns: Sequence[Turn]) -> Iterator[Message]:
    indexes = count()
    for one in turns:
        placed = [part if isinstance(part, str) else next(indexes) for part in one.parts]
        parts = joined(placed)
        says = "tool_calls" in one.extra or any(isinstance(p, int) or p.strip() for p in parts)
        if says or one.role == "tool":
            numbered = zip(placed, one.parts, strict=True)
            clips = tuple(int(number) for number, part in numbered if isinstance(part, ClipPart))
            yield Message(one.role, parts, one.taught, one.extra, clips)
        elif one.role != "system":
            raise RowRejected("empty_text", f"a turn of the {one.role} is missing, null or blank")
