"""Conversations under a Jinja chat template, with labels on the taught replies.

Nothing here knows a template's syntax for turns. To find a reply, the conversation is rendered
once more with a stand-in in its place: the reply is what differs.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from typing import Any

import jinja2

from mm_assets.chat.jinja import compile_template
from mm_assets.chat.labels import Labeller, Rendered, Scaffold
from mm_assets.chat.typed_tokens import TypedTokens
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.conversation import Conversation, Message, Picture
from mm_assets.errors import ModelError, RowRejected, SettingsError
from mm_assets.settings.fields import Settings

Chat = list[dict[str, Any]]

_STAND_IN = "\udfff"
_OTHER_DAY = date(1999, 12, 28)
_FRAMES_PICTURES = re.compile(r"vision|image|img|video|row_\d")
_EMPTY_THINKING = re.compile(r"<think>\s*</think>")
_ROLE_PROBES = {
    "assistant": ("user", "assistant"),
    "system": ("system", "user", "assistant"),
    "tool": ("user", "assistant", "tool", "assistant"),
}
_PROBE = Conversation(
    (Message("user", (0, "What is it?")), Message("assistant", ("A disc.",), True)), (Picture(""),)
)


class ChatTemplate:
    def __init__(
        self,
        name: str,
        source: str,
        vocabulary: Vocabulary,
        placeholder: str,
        settings: Settings,
    ) -> None:
        """`placeholder` is what the template writes for an image. `name` is for messages."""
        self._vocabulary, self._placeholder = vocabulary, placeholder
        system, allowed = settings.system_prompt, settings.allowed_special_tokens
        self._system = (Message("system", (system,)),) if system else ()
        # A fixed day, since the same row must always give the same tokens.
        self._clock = date.fromisoformat(settings.template_date).strftime
        self._dated = "strftime_now" in source
        controls = sorted([placeholder, *vocabulary.controls], key=len, reverse=True)
        self._typed = TypedTokens(controls, allowed)
        self._control = re.compile("|".join(map(re.escape, controls)))
        self._turn_end = re.compile(rf"\s*(?:{self._control.pattern})")
        for token in allowed:
            if vocabulary.token_id(token) is None:
                raise SettingsError(f"{token} in allowed_special_tokens is no token of {name}.")
            if token in (*vocabulary.named.values(), *self._control.findall(source)) or (
                _FRAMES_PICTURES.search(token)
            ):
                raise SettingsError(
                    f"{token} frames turns or pictures, so a row must not be able to write it. "
                    "Take it out of allowed_special_tokens."
                )
        try:
            self._template = compile_template(source)
            self._as_text: list[str] = []
            for role in _ROLE_PROBES:
                self._choose_form(role)
            question = self._chat(_PROBE.messages[:1])
            self._prompt_ends_in_space = self._run(question, (), prompt=True).endswith(" ")
            self.render(_PROBE, [Scaffold("", "", (1,))])
        except (jinja2.TemplateError, RowRejected) as error:
            fault = getattr(error, "detail", f"it is not valid Jinja ({error})")
            raise ModelError(
                f"The chat template of {name} cannot write a question about a picture and its "
                f"answer: {fault}. Replace it in a copy of the checkpoint, or "
                "for a Qwen model set chat_template to chatml."
            ) from None

    def render(self, conversation: Conversation, scaffolds: Sequence[Scaffold]) -> Rendered:
        """Raises `RowRejected`."""
        draft = self.draft(conversation, scaffolds)
        return draft.finish(self._vocabulary.encode(draft.runs))

    def draft(
        self, conversation: Conversation, scaffolds: Sequence[Scaffold], *, rejected: bool = False
    ) -> Labeller:
        """Of the conversation, or of its `rejected` side. Raises `RowRejected`."""
        own = conversation.rejected_side if rejected else conversation.messages
        messages = own if own[0].role == "system" else (*self._system, *own)
        chat, tools = self._chat(messages), self._typed.hide(conversation.tools)
        whole = self._run(chat, tools)
        if (written := whole.count(self._placeholder)) != len(scaffolds):
            raise RowRejected(
                "template_drops_picture", f"it writes {written} of {len(scaffolds)} pictures"
            )
        warnings = set(self._losses(chat, tools, whole))
        typed = [conversation.tools, *([message.texts, message.extra] for message in own)]
        warnings.update(["special_token_as_text"] if self._typed.occur_in(typed) else [])
        if conversation.reply_apart:
            prompt = self._run(chat[:-1], tools, prompt=True)
            if not whole.startswith(prompt) or "template_rewrites_turns" in warnings:
                raise RowRejected("template_alters_text", "it changes this row's text")
            replies = [(len(prompt), len(whole))]
        else:
            taught = (number for number, message in enumerate(messages) if message.taught)
            replies = [self._reply(chat, number, tools, whole) for number in taught]
        if not self._control.search(whole, *replies[-1]):
            warnings.add("template_never_ends_reply")
        if thoughts := _EMPTY_THINKING.findall(whole):
            texts = " ".join(text for message in messages for text in message.texts)
            if len(thoughts) > len(_EMPTY_THINKING.findall(texts)):
                warnings.add("template_adds_thinking")
        labeller = Labeller(self._vocabulary, tuple(sorted(warnings)))
        self._label(labeller, whole, replies, scaffolds, conversation.reply_apart)
        return labeller

    def _choose_form(self, role: str) -> None:
        """Some templates take a role's content only as a string, and print a list as it is."""
        chat = [
            {"role": one, "content": [{"type": "text", "text": _STAND_IN if one == role else "?"}]}
            for one in _ROLE_PROBES[role]
        ]
        for form in (chat, [_with_text(one) if one["role"] == role else one for one in chat]):
            with suppress(RowRejected):
                if _STAND_IN in self._run(form, ()):  # A printed list would show it escaped.
                    self._as_text += [role] * (form is not chat)
                    return

    def _chat(self, messages: Sequence[Message]) -> Chat:
        hide = self._typed.hide
        return [
            {
                "role": message.role,
                "content": [
                    {"type": "text", "text": hide(p)} if isinstance(p, str) else {"type": "image"}
                    for p in message.parts
                ],
                **(hide(_with_aliases(message.extra)) if message.extra else {}),
            }
            for message in messages
        ]

    def _run(self, chat: Chat, tools: Sequence[Any], *, prompt: bool = False, **more: Any) -> str:
        named = {**self._vocabulary.named, "strftime_now": self._clock, **more}
        if self._as_text:
            chat = [_with_text(one) if one["role"] in self._as_text else one for one in chat]
        try:
            return self._template.render(
                messages=chat, tools=tools or None, add_generation_prompt=prompt, **named
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            cause = ascii(str(error)[:200])
            raise RowRejected("template_refuses_row", f"it fails with {cause}") from None

    def _losses(self, chat: Chat, tools: Sequence[Any], whole: str) -> list[str]:
        """What the template leaves out or rewrites, beyond trimming."""
        texts = [part.get("text", "") for message in chat for part in message["content"]]
        texts += [str(message.get("reasoning_content", "")) for message in chat]
        rewritten = any(text.strip() not in whole for text in texts)
        ignored = tools and self._run(chat, ()) == whole
        dated = self._dated and self._run(chat, tools, strftime_now=_OTHER_DAY.strftime) != whole
        found = {"rewrites_turns": rewritten, "drops_tools": ignored, "writes_date": dated}
        return [f"template_{kind}" for kind, holds in found.items() if holds]

    def _reply(self, chat: Chat, number: int, tools: Sequence[Any], whole: str) -> tuple[int, int]:
        """Where in `whole` a message's content lies, with the token that ends its turn."""

        def with_content(content: Chat) -> str:
            changed = {"role": "assistant", "content": content}
            return self._run([*chat[:number], changed, *chat[number + 1 :]], tools)

        if "tool_calls" in chat[number] and with_content(chat[number]["content"]) == whole:
            raise RowRejected("template_drops_reply", f"it leaves out turn {number}'s tool calls")
        before, found, after = with_content([{"type": "text", "text": _STAND_IN}]).partition(
            _STAND_IN
        )
        start = _shared(before, whole)
        tail = _shared(after[::-1], whole[start:][::-1])
        end = len(whole) - tail
        if not found or not whole[start:end].strip():
            raise RowRejected("template_drops_reply", f"it leaves out turn {number}")
        if self._control.search(before[start:] + after[: len(after) - tail]):
            raise RowRejected(
                "template_alters_text", f"it writes other turns by what {number} says"
            )
        # A space after `Assistant:` is the first thing that the model must write.
        if whole[start - 1 : start] == " " and not self._prompt_ends_in_space:
            start -= 1
        ending = self._turn_end.match(whole, end)
        return start, ending.end() if ending else end

    def _label(
        self,
        labeller: Labeller,
        whole: str,
        replies: Sequence[tuple[int, int]],
        scaffolds: Sequence[Scaffold],
        apart: bool,
    ) -> None:
        images = iter(scaffolds)
        if not whole.startswith(self._vocabulary.named.get("bos_token") or _STAND_IN):
            labeller.open()
        in_reply = bytearray(len(whole))
        for start, end in replies:
            in_reply[start:end] = b"\1" * (end - start)
        controls = {found.start(): found[0] for found in self._control.finditer(whole)}
        ends = (start + len(token) for start, token in controls.items())
        edges = {0, len(whole), *controls, *ends, *(edge for reply in replies for edge in reply)}
        done = 0
        for start, end in pairwise(sorted(edges)):
            if apart and start == replies[0][0]:
                labeller.cut()
            if token := controls.get(start):
                done = start + len(token)
                if token == self._placeholder:
                    labeller.image(next(images), bool(in_reply[done - 1]))
                else:
                    labeller.control(token, bool(in_reply[done - 1]))
            elif start >= done:
                labeller.text(self._typed.reveal(whole[start:end]), bool(in_reply[start]))
        labeller.cut()


def _with_text(message: dict[str, Any]) -> dict[str, Any]:
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _with_aliases(extra: Mapping[str, Any]) -> dict[str, Any]:
    """transformers offers a template the reasoning under two names."""
    reasoning = extra.get("reasoning_content")
    return {**extra, **({"thinking": reasoning} if reasoning else {})}


def _shared(start: str, whole: str) -> int:
    """How many characters the two have in common from their beginning."""
    return len(start if whole.startswith(start) else os.path.commonprefix([start, whole]))  # noqa: RUF071
