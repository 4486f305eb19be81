"""Conversations under a Jinja chat template, with labels on the taught replies."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any

import jinja2

from mm_assets.chat.jinja import compile_template
from mm_assets.chat.labels import Labeller, Rendered
from mm_assets.chat.losses import require_media, require_prompts, thought
from mm_assets.chat.media import MediaTokens
from mm_assets.chat.replies import Marked, Replies
from mm_assets.chat.shapes import Shapes, StraightReplies
from mm_assets.chat.stops import Stops
from mm_assets.chat.tracing import traced_template
from mm_assets.chat.typed_tokens import TypedTokens, framing_tokens
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.chat.writer import STAND_IN, Chat, Writer
from mm_assets.conversation import Conversation, Media, Message
from mm_assets.errors import ModelError, RowRejected, SettingsError
from mm_assets.settings.fields import Settings

_OTHER_DAY = date(1999, 12, 28)
_PROBE = Conversation(
    (Message("user", (0, "What is it?")), Message("assistant", ("A disc.",), True)), (Media(""),)
)


class ChatTemplate:
    def __init__(
        self,
        name: str,
        source: str,
        vocabulary: Vocabulary,
        placeholder: str,
        stop_ids: Sequence[int],
        settings: Settings,
        of_clip: str | None = None,
    ) -> None:
        """`placeholder` and `of_clip` are what it writes for an image and for a clip.

        `name` is for messages.
        """
        self._vocabulary, self._source = vocabulary, source
        self._placeholders = {placeholder: False} | ({of_clip: True} if of_clip else {})
        """Whether each is a clip's."""
        system, allowed = settings.system_prompt, settings.allowed_special_tokens
        self._system = (Message("system", (system,)),) if system else ()
        self._dated, self._reads_think_tags = "strftime_now" in source, "</think>" in source
        controls = sorted([*self._placeholders, *vocabulary.controls], key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)))
        stops = vocabulary.stop_tokens(stop_ids)
        frames = framing_tokens(vocabulary, source) | {*self._placeholders, *stops}
        for token in allowed:
            if vocabulary.token_id(token) is None:
                raise SettingsError(f"{token} in allowed_special_tokens is no token of {name}.")
            if token in frames:
                raise SettingsError(
                    f"{token} frames turns or pictures, so a row must not be able to write it. "
                    "Take it out of allowed_special_tokens."
                )
        self._typed = TypedTokens(frames)
        self._typed_when_apart = TypedTokens({*controls} - {*allowed})
        variables = {
            **vocabulary.named,
            # A fixed day, since the same row must always give the same tokens.
            "strftime_now": date.fromisoformat(settings.template_date).strftime,
            **settings.template_variables,
        }
        try:
            self._writer = Writer(compile_template(source), variables)
            self._stops = Stops(self._writer, frames, stops)
            self._replies = Replies(self._writer, self._stops)
            self.render(_PROBE, [MediaTokens("", "", (1,))])
        except (jinja2.TemplateError, RowRejected) as error:
            fault = getattr(error, "detail", f"it is not valid Jinja ({error})")
            raise ModelError(
                f"The chat template of {name} cannot write a question about a picture and its "
                f"answer: {fault}. Replace it in a copy of the checkpoint, or "
                "for a Qwen model set chat_template to chatml."
            ) from None

    def render(
        self, conversation: Conversation, media: Sequence[MediaTokens], *, rejected: bool = False
    ) -> Rendered:
        """Of the conversation, or of its `rejected` side. Raises `RowRejected`."""
        labeller = Labeller(self._vocabulary)
        self._write(conversation, labeller, self._writer, self._replies, media, rejected)
        return labeller.finish()

    def by_shape(self, said: Mapping[str, Any]) -> Rendered | None:
        """What `render` gives, where that can be shown, from `Conversation.as_json`.

        Raises `RowRejected`.
        """
        if said["tools"] or said["rejected_messages"] or said["reply_apart"]:
            return None
        return self._shapes.render(said["messages"])

    @cached_property
    def _shapes(self) -> Shapes:
        replies, vocabulary = StraightReplies(self._writer, self._stops), self._vocabulary

        def write(conversation: Conversation, labeller: Labeller) -> None:
            traced = self._writer.under(traced_template(self._source))
            self._write(conversation, labeller, traced, replies)

        sought = {*vocabulary.controls, *self._placeholders, "<think>", "</think>"}
        return Shapes(vocabulary, sought | {vocabulary.named.get("bos_token") or STAND_IN}, write)

    def _write(
        self,
        conversation: Conversation,
        labeller: Labeller,
        writer: Writer,
        finder: Replies,
        media: Sequence[MediaTokens] = (),
        rejected: bool = False,
    ) -> None:
        own = conversation.rejected_side if rejected else conversation.messages
        messages = own if own[0].role == "system" else (*self._system, *own)
        typed = self._typed_when_apart if conversation.reply_apart else self._typed
        are_clips = [one.kind == "video" for one in conversation.media]
        chat = _chat(messages, typed, are_clips)
        writer = self._writer_for(writer, conversation, typed)
        whole = self._whole(writer, chat, bool(conversation.tools))
        if conversation.reply_apart:
            require_media(whole, self._placeholders, are_clips)
            text, replies = self._to_the_end(writer, chat, whole)
        elif messages[-1].role != "assistant" and not any(one.taught for one in messages):
            text, replies = writer.write(chat, prompt=True), []
        else:
            taught = [number for number, message in enumerate(messages) if message.taught]
            text, replies = finder.marked(writer, chat, whole, taught)
        require_media(text, self._placeholders, are_clips)
        require_prompts(text, chat)
        if typed.occur_in([conversation.tools, *([one.texts, one.extra] for one in own)]):
            labeller.warnings.append("special_token_as_text")
        if self._dated and writer.given(strftime_now=_OTHER_DAY.strftime).write(chat) != whole:
            labeller.warnings.append("template_writes_date")
        self._label(labeller, text, replies, media, typed, conversation.reply_apart)

    def in_written_order(self, conversation: Conversation) -> Conversation:
        """With its media numbered as they are written. Some templates put pictures before clips."""
        own, are_clips = conversation.messages, [m.kind == "video" for m in conversation.media]
        if len({*are_clips}) < 2:
            return conversation
        messages = own if own[0].role == "system" else (*self._system, *own)
        text = self._writer.write(_chat(messages, self._typed, are_clips))
        require_media(text, self._placeholders, are_clips)
        left = {kind: [n for n, one in enumerate(are_clips) if one == kind] for kind in (0, 1)}
        written = (token for token in self._control.findall(text) if token in self._placeholders)
        return conversation.renumbered([left[self._placeholders[t]].pop(0) for t in written])

    def _writer_for(self, writer: Writer, conversation: Conversation, typed: TypedTokens) -> Writer:
        if tools := typed.hide(conversation.tools):
            writer = writer.offering(tools)
        # By both sides of a pair, which must have one prompt.
        if any(map(self._reasons, (*conversation.messages, *conversation.rejected))):
            writer = writer.given(enable_thinking=True)
        return writer

    def _reasons(self, message: Message) -> bool:
        tagged = self._reads_think_tags and message.role == "assistant"
        return "reasoning_content" in message.extra or (tagged and bool(thought(message.as_chat())))

    def _whole(self, writer: Writer, chat: Chat, has_tools: bool) -> str:
        if not writer.writes_calls and any("tool_calls" in message for message in chat):
            reason = "template_drops_tools" if has_tools else "template_drops_reply"
            raise RowRejected(reason, "it cannot write tool calls")
        whole = writer.write(chat)
        if has_tools and writer.given(tools=None).write(chat) == whole:
            raise RowRejected("template_drops_tools", "it leaves out the row's tools")
        return whole

    def _to_the_end(self, writer: Writer, chat: Chat, whole: str) -> Marked:
        """For a reply apart: the text is as typed, and all after the prompt is taught."""
        prompt = writer.write(chat[:-1], prompt=True)
        texts = (part.get("text", "") for message in chat for part in message["content"])
        if not whole.startswith(prompt) or any(text.strip() not in whole for text in texts):
            raise RowRejected("template_alters_text", "it changes this row's text")
        body, added = self._stops.cut(whole[len(prompt) :], chat[-1])
        text = prompt + body + added if added else whole
        return Marked(text, [(len(prompt), len(text))])

    def _label(
        self,
        labeller: Labeller,
        text: str,
        replies: Sequence[tuple[int, int]],
        media: Sequence[MediaTokens],
        typed: TypedTokens,
        apart: bool,
    ) -> None:
        images = iter(media)
        if not text.startswith(self._vocabulary.named.get("bos_token") or STAND_IN):
            labeller.open()
        in_reply = bytearray(len(text))
        for start, end in replies:
            in_reply[start:end] = b"\1" * (end - start)
        controls = {found.start(): found[0] for found in self._control.finditer(text)}
        ends = (start + len(token) for start, token in controls.items())
        edges = {0, len(text), *controls, *ends, *(edge for reply in replies for edge in reply)}
        done = 0
        for start, end in pairwise(sorted(edges)):
            if apart and start == replies[0][0]:
                labeller.cut()
            if token := controls.get(start):
                done = start + len(token)
                if token in self._placeholders:
                    labeller.image(next(images), bool(in_reply[done - 1]))
                else:
                    labeller.control(token, bool(in_reply[done - 1]))
            elif start >= done:
                labeller.text(typed.reveal(text[start:end]), bool(in_reply[start]))


def _chat(messages: Sequence[Message], typed: TypedTokens, are_clips: Sequence[bool]) -> Chat:
    hide = typed.hide
    return [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": hide(p)}
                if isinstance(p, str)
                else {"type": "video" if are_clips[p] else "image"}
                for p in message.parts
            ],
            **(hide(_with_aliases(message.extra)) if message.extra else {}),
        }
        for message in messages
    ]


def _with_aliases(extra: Mapping[str, Any]) -> dict[str, Any]:
    """transformers offers a template the reasoning under two names."""
    reasoning = extra.get("reasoning_content")
    return {**extra, **({"thinking": reasoning} if reasoning else {})}
