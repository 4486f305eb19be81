"""One row taken through a family by hand, and the same row through transformers' processor."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from mm_assets.encoders.interface import Rendered, Sizing
from mm_assets.encoders.model import Model
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings
from mm_assets.sources.facts import Picture, Text, Trajectory

TURNS = Trajectory(
    user=(Text("What is in "), Picture(0), Text(" the picture?")),
    assistant=(Text("It is  12 the maze.\n\n3"), Picture(1), Text("\nFinal Answer: yes")),
)


def model_of(location, memo=None, **settings) -> Model:
    return Model(Settings(model=str(location), **settings), Memo(memo))


def noise_picture(width: int, height: int, seed: int = 0) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


@dataclass(frozen=True)
class Conversation:
    turns: Trajectory
    pictures: list[Image.Image]
    layouts: list[Sizing]
    rendered: Rendered

    def encode(self, encoder):
        import torch

        pairs = zip(self.pictures, self.layouts, strict=True)
        pixels = torch.cat([encoder.prepare(picture, layout.steps) for picture, layout in pairs])
        return encoder.encode(pixels, [layout.grid for layout in self.layouts])

    def processed(self, processor, system_prompt=None, **options):
        """What a user of transformers alone would feed the model."""
        messages = [
            {
                "role": role,
                "content": [
                    {"type": "text", "text": event.text}
                    if isinstance(event, Text)
                    else {"type": "image"}
                    for event in events
                ],
            }
            for role, events in (
                ("system", [Text(system_prompt)] if system_prompt else []),
                ("user", self.turns.user),
                ("assistant", self.turns.assistant),
            )
            if events
        ]
        pairs = zip(self.pictures, self.layouts, strict=True)
        images = [apply_steps(picture, layout.steps) for picture, layout in pairs]
        text = processor.apply_chat_template(messages)
        return processor(text=[text], images=[images], return_tensors="pt", **options)


def converse(family, turns=TURNS, sizes=((150, 70), (60, 100))) -> Conversation:
    asked = sum(isinstance(event, Picture) for event in turns.user)
    layouts = [
        family.geometry.sizing(
            *size, "observation" if index < asked else "generated_state", family.geometry.caps[0]
        )
        for index, size in enumerate(sizes)
    ]
    pictures = [noise_picture(*size, seed) for seed, size in enumerate(sizes)]
    return Conversation(turns, pictures, layouts, family.renderer().render(turns, layouts))
