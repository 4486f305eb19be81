"""One row taken through a family by hand, and the same row through transformers' processor."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mm_assets.chat.labels import Rendered
from mm_assets.conversation import Conversation, Media, Message
from mm_assets.encoders.interface import Sizing
from mm_assets.encoders.model import Model
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings


def exchange(user, assistant):
    """As Zebra-CoT gives it. A number is a picture."""
    messages = (Message("user", user), Message("assistant", assistant, taught=True))
    pictures = tuple(Media("") for message in messages for _ in message.media)
    return Conversation(messages, pictures, reply_apart=True)


TURNS = exchange(
    ("What is in ", 0, " the picture?"), ("It is  12 the maze.\n\n3", 1, "\nFinal Answer: yes")
)


def model_of(location, memo=None, **settings) -> Model:
    return Model(Settings(model=str(location), **settings), Memo(memo))


def render(family, turns, sizings, template=None):
    roles = [message.role for message in turns.messages for _ in message.media]
    return (template or family.template()).render(
        turns, list(map(family.media_tokens, sizings, roles))
    )


def noise_picture(width: int, height: int, seed: int = 0) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


@dataclass(frozen=True)
class Example:
    turns: Conversation
    pictures: list[Image.Image]
    sizings: list[Sizing]
    rendered: Rendered

    @property
    def requests(self):
        return [sizing.request(Media(""), "visual") for sizing in self.sizings]

    def encode(self, encoder):
        prepared = list(map(encoder.prepare, self.pictures, self.requests))
        return encoder.encode(prepared, self.requests)

    def processed(self, processor, system_prompt=None, **options):
        """What a user of transformers alone would feed the model."""
        system = [Message("system", (system_prompt,))] if system_prompt else []
        messages = [message.as_chat() for message in (*system, *self.turns.messages)]
        pairs = zip(self.pictures, self.sizings, strict=True)
        images = [apply_steps(picture, sizing.steps) for picture, sizing in pairs]
        text = processor.apply_chat_template(messages)
        return processor(text=[text], images=[images], return_tensors="pt", **options)


def converse(family, turns=TURNS, sizes=((150, 70), (60, 100))) -> Example:
    sizings = [
        family.geometry.sizing(*size, role, family.geometry.caps[0])
        for size, role in zip(sizes, turns.image_roles, strict=True)
    ]
    pictures = [noise_picture(*size, seed) for seed, size in enumerate(sizes)]
    return Example(turns, pictures, sizings, render(family, turns, sizings))
