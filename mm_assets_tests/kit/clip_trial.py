"""As `Trial`, for rows with clips."""

import re

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mm_assets_tests.kit.chats import Chats, said
from mm_assets_tests.kit.clips import decode_all, write_clip
from mm_assets_tests.kit.tiny.templates import as_taught
from mm_assets_tests.kit.trial import Trial

CLIPS = {
    "long.mp4": {"frames": 73, "fps": 10, "size": (160, 96)},
    "tall.mp4": {"frames": 73, "fps": 10, "size": (64, 112), "seed": 1},
    "twin.mp4": {"frames": 73, "fps": 10, "size": (160, 96), "seed": 3},
    "short.mp4": {"frames": 41, "fps": 25, "size": (96, 64), "seed": 2},
}
ROWS = [
    said("Count to three. ", "1, 2, 3."),
    said("<image>What is this?", "A maze.", images=["3.png"]),
    said("<video>What happens?", "It counts.", videos=["short.mp4"]),
    said("Is <video> like <image>?", "Hardly.", videos=["long.mp4"], images=["1.png"]),
    said("<video>And now?", "Again.", "Or <video>?", "Too.", videos=["twin.mp4", "long.mp4"]),
]


def with_clips(folder, model, rows):
    chats = Chats(folder, model).write("rows.jsonl", rows)
    for name in CLIPS.keys() & {name for row in rows for name in row.get("videos", ())}:
        if not (chats.source / name).exists():  # x264 does not always write the same bytes.
            write_clip(chats.source / name, **CLIPS[name])
    return chats


def for_two_ranks(folder, model):
    """Built. With batches of one, the ranks never have the same kinds or numbers of media."""
    rows = [*(ROWS[number] for number in (2, 0, 1, 4, 3)), said("Hi.", "Ho.")]
    chats = with_clips(folder, model, rows)
    chats.build(precision="float32", video_max_frames=4, cut="tower")
    return chats


def stock_row(processor, chats, row, chosen=None, prompt=False, **options):
    """The processor chooses from all frames, unless each clip's numbers are `chosen`."""
    pictures, names = map(chats.picture, row.get("images", ())), iter(row.get("videos", ()))
    numbers, described, shown = iter(chosen or ()), [], []

    def part(text):
        if text == "<image>":
            shown.append({"type": "image", "image": next(pictures)})
        elif text == "<video>":
            frames = decode_all(chats.source / (name := next(names)))
            (count, height, width, _), fps = frames.shape, CLIPS[name]["fps"]
            facts = {"total_num_frames": count, "fps": fps, "duration": count / fps}
            described.append(facts | {"width": width, "height": height})
            if chosen:
                described[-1]["frames_indices"] = own = list(next(numbers))
                frames = frames[own]
            shown.append({"type": "video", "video": frames})
        else:
            return {"type": "text", "text": text}
        return shown[-1]

    chat = [
        one | {"content": [part(t) for t in re.split("(<image>|<video>)", one["content"]) if t]}
        for one in row["messages"]
    ]
    if described:
        options |= {"video_metadata": described, "do_sample_frames": not chosen}
    inputs = stock_inputs(processor, chat, options, prompt)
    if len({one["type"] for one in shown}) == 2 and "pixel_attention_mask" in inputs:
        _put_pictures_back(processor, inputs, shown)
    return inputs


def stock_inputs(processor, chat, options, prompt=False):
    taught = processor.chat_template if prompt else as_taught(processor.chat_template)
    return processor.apply_chat_template(
        chat,
        None if taught == processor.chat_template else taught,
        add_generation_prompt=prompt,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def _put_pictures_back(processor, inputs, shown):
    """SmolVLM's processor writes a clip's pixels over those of its row's pictures."""
    own = {"image": processor.image_processor, "video": processor.video_processor}
    (frames,) = [dict(inputs)] * sum(one["type"] == "video" for one in shown)
    parts = [
        own["image"]([one["image"]], return_tensors="pt") if "image" in one else frames
        for one in shown
    ]
    for name in ("pixel_values", "pixel_attention_mask"):
        inputs[name] = torch.cat([one[name] for one in parts], dim=1)


def frames_of(item):
    return [list(clip["frames"]) for clip in item["preprocessing"].get("videos", ())]


class ClipTrial(Trial):
    """transformers is given the frames that the cache chose, decoded by PyAV alone."""

    def __init__(self, folder, model, rows=ROWS, **settings):
        self.chats, self.rows = with_clips(folder, model, rows), rows
        self.settings = {"precision": "float32", "video_max_frames": 6, **settings}
        self.cache = self.chats.cache(**self.settings)
        self.items = sorted(self.cache, key=lambda item: item["source"]["row"])
        if len(self.items) < len(rows):
            raise Rejected(*self.cache.rejects.iloc[0][["reason", "detail"]])
        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32, use_kernels=False
        )
        self.stock = [
            stock_row(self.processor, self.chats, row, frames_of(item))
            for row, item in zip(rows, self.items, strict=True)
        ]

    def require_equal(self):
        """Where transformers cannot run a row that has both kinds, only its ids are compared."""
        for number, row in reversed(list(enumerate(self.rows))):
            if {"images", "videos"} <= row.keys() and not self._runs(number):
                item, inputs = self.items.pop(number), self.stock.pop(number)
                assert item["input_ids"].tolist() == inputs["input_ids"][0].tolist(), "ids differ"
        super().require_equal()

    def _runs(self, number):
        try:
            self._row_loss(number)
        except ValueError as error:
            if not re.search("tokens do not match|placeholder tokens", str(error)):
                raise
            return False
        return True


class Rejected(Exception):
    """With the reason and the detail of the first row that was."""
