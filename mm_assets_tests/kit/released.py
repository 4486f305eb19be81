"""The released chat templates that TRL ships, each with a tiny tokenizer that has its tokens."""

import json
import re
from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mm_assets.chat.media import MediaTokens
from mm_assets.chat.template import ChatTemplate
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.checkpoints.checkpoint import open_checkpoint
from mm_assets.conversation import Conversation, Media, Message
from mm_assets.io.digests import Memo
from mm_assets.settings import Settings
from mm_assets_tests.kit.chats import taught_runs
from mm_assets_tests.kit.tiny import vocabularies

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]+>|<\w+\|>|<(?:start|end)_of_\w+>|<image>|\[/?[A-Z][A-Z_]{2,}\]"
)
_PICTURE = re.compile(r"image|IMG|patch|unused_200054")
_STOPS = ("</s>", "<|user|>", "<|observation|>")
"""GLM's generation config lists the tokens that open the next turn."""
SEEING = (
    "{% set shown = namespace(all=[]) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set text %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endset %}"
    "{% set shown.all = shown.all + [{'role': 'user', 'content': text}] %}"
    "{% else %}{% set shown.all = shown.all + [m] %}{% endif %}{% endfor %}"
    "{% set messages = shown.all %}"
)
"""Lets a template for text alone, as those of vision models are often made from, take a picture."""


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def _base():
    return vocabularies.qwen()[0].to_str()


class Released:
    def __init__(self, name, folder, source=None, special=(), **settings):
        self.name, self.source = name, source or source_of(name)
        self.tokenizer = Tokenizer.from_str(_base())
        self.tokenizer.add_special_tokens([*NAMED.values(), *special, *_TOKEN.findall(self.source)])
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(NAMED))
        shown = self.stock([{"role": "user", "content": [{"type": "image"}]}])
        pad = [token for token in _TOKEN.findall(shown) if _PICTURE.search(token)]
        pad = next((token for token in pad if "begin" not in token), "<image>")
        self._picture = MediaTokens(pad, pad, (1,))
        stops = [id_ for id_ in map(self.tokenizer.token_to_id, _STOPS) if id_ is not None]
        vocabulary = Vocabulary(open_checkpoint(str(folder), None, Memo(None)))
        self.template = ChatTemplate(
            name,
            self.source,
            vocabulary,
            pad,
            stops,
            Settings(template_date=date.today(), **settings),
        )

    def decode(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def labelled(self, chat, tools=()):
        messages = tuple(map(_message, chat))
        pictures = tuple(Media("") for message in messages for _ in message.media)
        conversation = Conversation(messages, pictures, tools=tools)
        rendered = self.template.render(conversation, [self._picture] * len(pictures))
        return rendered.input_ids.tolist(), rendered.labels

    def ours(self, chat, tools=()):
        """The text, the taught runs, and the ids."""
        ids, labels = self.labelled(chat, tools)
        return self.decode(ids), taught_runs(self, labels), ids

    def stock(self, chat, tools=(), **variables):
        return self._render(self.source, chat, tools, variables)[0][0]

    def training_variant(self, chat, tools=(), **variables):
        """The text and the taught runs under TRL's training variant, or None if it has none."""
        if not (FOLDER / f"{self.name}_training.jinja").exists():
            return None
        variables["return_assistant_tokens_mask"] = True
        (text,), (spans,) = self._render(source_of(f"{self.name}_training"), chat, tools, variables)
        runs, done = [], None
        for start, end in (span for span in spans if span[0] < span[1]):
            runs.append((runs.pop() if start == done else "") + text[start:end])
            done = end
        return text, runs

    def _render(self, source, chat, tools, variables):
        variables = NAMED | variables
        return render_jinja_template([chat], list(tools) or None, None, source, **variables)


def _message(message):
    content = message["content"]
    listed = [{"text": content}] if isinstance(content, str) else content
    parts = tuple(part.get("text", 0) for part in listed if part.get("text") != "")
    extra = {name: value for name, value in message.items() if name not in ("role", "content")}
    taught = extra.pop("taught", message["role"] == "assistant")
    return Message(message["role"], parts, taught, extra)
