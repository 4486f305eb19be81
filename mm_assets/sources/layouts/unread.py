"""Rejects a row for a field that is not read, though it plainly belongs to the exchange.

Any other field that is not read is metadata. So is one that only repeats what the row shows.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from mm_assets.conversation import Conversation, Stretch
from mm_assets.errors import RowRejected
from mm_assets.sources.containers.base import Number, Record
from mm_assets.sources.layouts.base import snake_name
from mm_assets.sources.layouts.cells import as_list, leaves, nested, truth
from mm_assets.sources.layouts.turns import unsupported
from mm_assets.sources.pictures.values import (
    content_in,
    is_clip,
    is_media_name,
    is_picture_data,
    is_picture_name,
    is_same_file,
    name_in_address,
)

_WHERE = r"(_?\d+)?(_?(path|file|file_?name|name|url|uri|link|id|bytes|base64|b64|data|list)s?)?"
_PICTURE_NAME = re.compile(rf"(\w+_)?(image|img|picture|photo|pic|screenshot)s?{_WHERE}(_?\d+)?")
_MEDIA_NAME = re.compile(rf"(\w+_)?(video|audio)s?{_WHERE}")
_FURTHER_PICTURE = re.compile(
    r"(\w+_)?(masks?|depth)(_\w+)?|(image|img)_?(url_|path_)?\d+\w*"
    r"|(second|other|ref|reference|target|right|after|edited|conditioning)_(image|img)\w*"
)
_PROVENANCE = re.compile(
    r"(\w+_)?id|key|title|(file_?)?name|meta(data)?|info|exif|url"
    r"|(source|orig)(?!\w*_(image|img|audio)s?$)\w*"
)
_FLAG = re.compile(r"(has|is|with|use|n|num)_\w+")
_FORM = ("system", "user", "human", "assistant", "gpt", "text", "image")
"""The roles and types in a list of messages, which are not its text."""
_NUMBERS = re.compile(r"[-+\d.e,;\s()\[\]]+")
_TAG = re.compile(r"<[^<>]{1,40}>")


class _Shown:
    """What a row's conversation shows, to compare an unread field with."""

    def __init__(self, record: Record, conversation: Conversation) -> None:
        self.record, self._conversation = record, conversation
        contents = (media.content for media in conversation.media)
        self.pictures = [one for c in contents for one in (c if isinstance(c, tuple) else [c])]
        self.has_clip = any(media.kind == "video" for media in conversation.media)

    @cached_property
    def _words(self) -> str:
        messages = (*self._conversation.messages, *self._conversation.rejected)
        return _words(" ".join(text for message in messages for text in message.texts))

    def lacks_text(self, value: Any) -> bool:
        texts = {_words(one) for one in leaves(value) if isinstance(one, str) and one not in _FORM}
        # Scripts without spaces have no edges to their words.
        return any((t if t.isascii() else t.strip()) not in self._words for t in texts if t.strip())

    def lacks_numbers(self, value: Any) -> bool:
        spelled = (one for one in leaves(value) if isinstance(one, str) and _NUMBERS.fullmatch(one))
        numbers = [number for one in spelled for number in re.findall(r"[\d.]+", one)]
        return len(numbers) > 1 and self.lacks_text(numbers)

    @cached_property
    def _reply(self) -> str:
        return _words(" ".join(self._conversation.messages[-1].texts))

    @property
    def is_picked(self) -> bool:
        """Whether the reply could be an option's letter or place."""
        return re.fullmatch(r" [a-j\d] ", self._reply) is not None

    def lacks_options(self, value: Any) -> bool:
        """A question may mention its options without saying which one the reply stands for."""
        unexplained = self.is_picked and self._words.count(self._reply) == 1
        return self.lacks_text(value) or (unexplained and isinstance(value, list))

    def lacks_reply(self, value: Any) -> bool:
        return self._conversation.messages[-1].role == "user" and self.lacks_text(value)

    def has_other_pictures(self, value: Any) -> bool:
        return [content_in(self.record.members, one) for one in as_list(value)] != self.pictures


BOXES = ("boxes or points", "boxes")
_TEMPLATES = "write it into the turns with prompt_template or reply_template"
_NAMED = "name it in columns, or use it in prompt_template or reply_template"
_LEAVE_OUT = 'to leave such replies out, set columns={kto_tag="%s"}'
_REPLIES = "response|answer|reply|completion|output|message|conversation|text|caption|tool"
_SIDES = "rejected|chosen|negative|worse|better|dispreferred"
_Test = Callable[[_Shown, Any], bool]
_EXCHANGE: tuple[tuple[str, _Test, str, str], ...] = (
    (
        r"(\w+_)?(choices|options)|(option|choice)(_?[a-z]|_?\d+|_list|_texts?)?|op[ab]"
        r"|candidates|candidate_answers|distractors|alternatives|opts",
        _Shown.lacks_options,
        "options",
        _TEMPLATES,
    ),
    (
        r"a|ans(wer)?_?([a-e\d]|list)|possible_answers",
        lambda shown, value: shown.is_picked and shown.lacks_text(value),
        "options",
        _TEMPLATES,
    ),
    (r"answers?", _Shown.lacks_reply, "a reply", _NAMED),
    (r"hints?(_text)?|context|passage", _Shown.lacks_text, "a hint", _NAMED),
    (
        r"prompt|questions?|query|problem|instructions?|inputs?|response|completion|output"
        r"|((chat|conversation|dialog|dialogue)_)?history|conversation|dialog(ue)?"
        r"|sys(tem)?_(prompt|message|instruction)s?",
        _Shown.lacks_text,
        "a part of the exchange",
        _NAMED,
    ),
    (
        "chat_template_kwargs",
        lambda *_: True,
        "variables for the chat template",
        "give them for all rows in template_variables, and list the field in ignore_fields",
    ),
    (
        r"(?!face_)(\w+_)?b?box(es)?(_\w+)?|objects|points?|regions?|polygons?",
        _Shown.lacks_numbers,
        BOXES[0],
        _TEMPLATES,
    ),
    (
        r"annotations|detections",
        lambda shown, value: "box" in str(value) and shown.lacks_numbers(value),
        BOXES[1],
        _TEMPLATES,
    ),
    (
        r"(\w+_)?(loss|train|label)_(mask|scale|weight|flag)s?",
        lambda _, value: not all(map(truth, leaves(value))),
        "loss flags",
        "give each message that is not to be taught the key loss, set to false",
    ),
    (
        r"loss|(sample_)?weights?|train|trainable|mask",
        lambda _, value: False in map(truth, leaves(value)),
        "a loss flag",
        "give each message that is not to be taught the key loss, set to false",
    ),
    (
        r"correct(ness)?|desirable",
        lambda _, value: str(value).lower() == "false",
        "the mark of a bad reply",
        _LEAVE_OUT,
    ),
    (r"is_(correct|desirable)", lambda _, v: truth(v) is False, "a bad reply's mark", _LEAVE_OUT),
    (
        rf"({_SIDES})_(image|img|picture)s?",
        _Shown.has_other_pictures,
        "the other pictures of a preference pair",
        "both sides of a pair must show the same pictures: leave the row out",
    ),
    (
        rf"({_SIDES})(_({_REPLIES})s?)?",
        lambda shown, value: truth(value) is not False and shown.lacks_text(value),
        "a side of a preference pair",
        "name both sides in columns, as chosen and rejected",
    ),
)


def require_all_read(record: Record, unread: Iterable[str], conversation: Conversation) -> None:
    shown = _Shown(record, conversation)
    for name in unread:
        value = nested(record.fields[name])
        plain, rules, may_be_plain = _about(name)
        if value is None or (may_be_plain and _is_plain(value)):
            continue
        if not (held := list(leaves(value))):
            continue
        for test, what, way_out in rules:
            if test(shown, value):
                raise _unread(name, what, way_out.replace("%s", name[:100]))
        _require_no_media(shown, name, plain, held)


def suspicion(name: str) -> str | None:
    """What a field's name suggests that it holds, where that could reject a row."""
    return next((what for _, what, _ in _about(name)[1]), None)


@lru_cache(4096)
def _about(name: str) -> tuple[str, list[tuple[_Test, str, str]], bool]:
    """The name as rules spell it, the rules for it, and whether the name itself says nothing."""
    plain = "option" if re.fullmatch("[AB]", name) else snake_name(name)
    rules = [rule[1:] for rule in _EXCHANGE if re.fullmatch(rule[0], plain)]
    named = _PICTURE_NAME.fullmatch(plain) or _MEDIA_NAME.fullmatch(plain)
    return plain, rules, not (rules or named)


def _is_plain(value: Any) -> bool:
    """Most metadata is a number or a word, which can hold no picture."""
    short = isinstance(value, str) and len(value) < 40 and "." not in value
    return short or isinstance(value, bool | Number)


def _is_prose(text: str) -> bool:
    """A sentence may end in a file's name."""
    return text.count(" ") > 3 and not re.search(r"[/\\]", text)


def _require_no_media(shown: _Shown, name: str, plain: str, held: Sequence[Any]) -> None:
    # Beside a picture, such a field says where that picture came from.
    origin = bool(shown.pictures) and _PROVENANCE.fullmatch(plain) is not None
    texts = [one for one in held if isinstance(one, str) and not isinstance(one, Number)]
    files = [name_in_address(text) for text in texts if not _is_prose(text)]
    # A number names a picture only as its id; `num_images` and `has_video` name none.
    names_one = not _FLAG.fullmatch(plain) and (
        any(isinstance(one, bytes) for one in held)
        or any(truth(text) is None for text in texts)
        or plain.endswith(("id", "ids"))
    )
    is_media = names_one and _MEDIA_NAME.fullmatch(plain)
    if shown.has_clip and "audio" not in plain and not any(isinstance(v, bytes) for v in held):
        # Beside a clip, a name or an address says where that clip came from.
        paths = (text for text in texts if not _is_prose(text) and "://" not in text)
        files = [p for p in paths if not any(is_same_file(p, used) for used in shown.pictures)]
        is_media = False
    embedded = (one for one in held if isinstance(one, bytes | Stretch))
    if any(is_clip(one) and one not in shown.pictures for one in embedded):
        raise unsupported(f"it has a clip in {name[:100]!r} (ignore_fields lets a field pass)")
    if not origin and (is_media or any(map(is_media_name, files))):
        raise unsupported(f"it has {name[:100]!r} (ignore_fields lets a field pass)")
    is_named = names_one and _PICTURE_NAME.fullmatch(plain) is not None
    further = _FURTHER_PICTURE.fullmatch(plain) is not None
    for one in held:
        content = content_in(shown.record.members, one)
        if isinstance(content, bytes):
            another = is_picture_data(content) and content not in shown.pictures
        elif isinstance(content, RowRejected) and content.reason == "web_address":
            another = is_named or is_picture_name(name_in_address(one))
            if another and not shown.pictures:
                raise RowRejected("web_address", f"{name[:100]!r}: {content.detail}")
            another = another and further
        else:
            another = isinstance(content, str) and is_picture_name(content) and not origin
            another = another and not _is_prose(one)
            known = (used for used in shown.pictures if isinstance(used, str) or not further)
            another = another and not any(is_same_file(content, used) for used in known)
        if another or (is_named and not shown.pictures):
            way_out = f'list it in images, or for the only one set columns={{image="{name[:100]}"}}'
            raise _unread(name, "a picture", way_out)


def _unread(name: str, what: str, way_out: str) -> RowRejected:
    return RowRejected(
        "unread_field",
        f"the field {name[:100]!r} looks like {what}, and is not read; {way_out}; or, if it does "
        "not change the row's meaning, list it in ignore_fields",
    )


def _words(text: str) -> str:
    """With a space at each end, so that `in` finds whole words."""
    return " ".join(["", *re.findall(r"\w+", _TAG.sub(" ", text).casefold()), ""])
