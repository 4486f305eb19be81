"""The tokenizer and the chat template with which a cache was written, found beside a model."""

from functools import cached_property
from typing import Any

from mm_assets.chat.labels import Rendered
from mm_assets.chat.media import MediaTokens
from mm_assets.chat.preamble import peeled
from mm_assets.chat.template import ChatTemplate
from mm_assets.checkpoints.checkpoint import local_folder, open_checkpoint
from mm_assets.conversation import IGNORED, Conversation, Message
from mm_assets.encoders.model import family_of
from mm_assets.encoders.transformers.loading import load_tokenizer
from mm_assets.errors import MMAssetsError, ModelError
from mm_assets.io.digests import Memo, digest_bytes
from mm_assets.reader import facts
from mm_assets.reader.cache import Cache
from mm_assets.settings.fields import Settings

_SETTINGS = ("system_prompt", "template_date", "template_variables", "allowed_special_tokens")
_EXCHANGE = Conversation((Message("user", ("Why?",)), Message("assistant", ("So.",), True)))


class Writing:
    def __init__(self, cache: Cache, location: str, revision: str | None) -> None:
        """Raises unless that checkpoint writes as the cache did. It reads no weights."""
        checkpoint = open_checkpoint(location, revision, Memo(None))
        self.tokenizer = load_tokenizer(checkpoint)
        cache.verify(tokenizer=self.tokenizer)
        render = facts.contracts_of(cache)["tokenizer"].identity["render"]
        if digest := render.get("template_sha256"):
            forms = peeled(checkpoint.chat_template())
            if digest not in (digest_bytes(form.encode()) for form in forms):
                raise ModelError("its chat template is not the cache's")
        settings = {name: render[name] for name in _SETTINGS if name in render}
        if not digest:
            settings["chat_template"] = "chatml"
        if cut := facts.contracts_of(cache)["encoder"].identity.get("cut"):
            settings["cut"] = cut
        self._family = family_of(checkpoint, Settings.model_validate(settings))
        self._template = self._family.template()
        labels = self.render(_EXCHANGE).labels
        self.end_of_turn = int(labels[labels != IGNORED][-1])

    def render(self, conversation: Conversation) -> Rendered:
        """With one token for each image and clip. Raises `RowRejected`."""
        pad, media = self._family.geometry.tokens["image_pad"], conversation.media
        has_clips = any(one.kind == "video" for one in media)
        template = self._clip_template if has_clips else self._template
        return template.render(conversation, [MediaTokens(pad, pad, (1,))] * len(media))

    @cached_property
    def _clip_template(self) -> ChatTemplate:
        return self._family.template(clips=True)


def find_writing(cache: Cache, model: Any) -> Writing:
    """In the checkpoint that `model` was loaded from, or else in the one that built the cache."""
    built = facts.contracts_of(cache)["tokenizer"].details
    places = [
        (model.name_or_path, getattr(model.config, "_commit_hash", None)),
        (built["model"], None if local_folder(built["model"]) else built.get("revision")),
    ]
    causes = []
    for location, revision in dict.fromkeys(place for place in places if place[0]):
        try:
            return Writing(cache, location, revision)
        except MMAssetsError as error:
            causes.append(f"{location}: {error}")
    heading = "Generating needs the tokenizer and chat template that the cache was built with."
    way_out = "Save that processor in the model's folder, with its save_pretrained."
    raise ModelError("\n".join([heading, *causes, way_out]))
