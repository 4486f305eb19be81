"""Runs a checkpoint's processor on one picture, and reads off what stands for it in the text."""

import copy
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from mm_assets.chat.media import MediaTokens
from mm_assets.chat.vocabulary import Vocabulary
from mm_assets.checkpoints.checkpoint import Checkpoint
from mm_assets.encoders.interface import (
    ALONE,
    AMONG_OTHERS,
    Grid,
    NumberInRow,
    Size,
    Sizing,
    Step,
    encoded_as,
)
from mm_assets.encoders.transformers.identity import pixel_identity
from mm_assets.encoders.transformers.loading import attempting, refusal
from mm_assets.errors import RowRejected

PROBE_SIZES = ((256, 64), (70, 300))
"""Thin, so that a processor which cuts pictures into tiles makes several, but few."""
GRID = "image_grid_thw"
_EDGE = "\ue000"
_COMPANION = (56, 56)


@dataclass(frozen=True)
class Processed:
    markup: str
    """What took the place of the picture's placeholder."""
    tensors: dict[str, Any]
    """All that the processor gave, for the picture and for any companions."""
    adds_special_tokens: bool


class _Listener:
    """A tokenizer that keeps what it was called with."""

    def __init__(self, tokenizer: Any, lock: threading.Lock, ids: bool) -> None:
        """Without `ids` it tokenises next to nothing, where a long clip would take seconds."""
        self._tokenizer, self._lock, self._ids = tokenizer, lock, ids
        self.texts: list[str] = []
        self.adds_special_tokens = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, **options: Any) -> Any:
        self.texts += [text] if isinstance(text, str) else text
        self.adds_special_tokens = options.get("add_special_tokens", True)
        if not self._ids and isinstance(text, list):
            text[:] = ["."] * len(text)  # In place, as the processor then counts pads in both.
        with self._lock:
            return self._tokenizer(text, **options)


class Processing:
    """Safe for threads."""

    def __init__(self, name: str, processor: Any, config: Any) -> None:
        self._name, self.processor = name, processor
        self._lock, self._takes_shapes = threading.Lock(), True
        token = getattr(processor, "image_placeholder_token", getattr(processor, "image_token", ""))
        if not token:
            raise refusal(name, "its processor has no token that marks a picture's place")
        self.placeholder = str(getattr(token, "content", token))
        with attempting(name, "running its processor"):
            alone = [self.of_size(size, ALONE) for size in PROBE_SIZES]
            firsts = [self.of_size(size, NumberInRow(0, 2)) for size in PROBE_SIZES]
            second = self.of_size(PROBE_SIZES[0], NumberInRow(1, 2))
            tokenizer = processor.tokenizer
            ids = Counter(tokenizer.encode(alone[0].markup, add_special_tokens=False))
            configured = getattr(config, "image_token_id", -1)
            self.pad_id: int = configured if configured in ids else ids.most_common(1)[0][0]
        self.pad: str = tokenizer.convert_ids_to_tokens(self.pad_id)
        self.probes = [*alone, *firsts, second]
        self.differs_among_others = list(map(self.positions, alone)) != list(
            map(self.positions, firsts)
        )
        """Whether a picture gets other positions when its row has another."""
        self._numbers = second.markup != firsts[0].markup
        self.gives_grids = all(len(one.tensors.get(GRID, ())) == 1 for one in alone)

    def facts(self) -> dict[str, Any]:
        """What a contract needs, as JSON."""
        with attempting(self._name, "reading its configs"):
            pixels = pixel_identity(self.processor)
        return {"pad": self.pad, "placeholder": self.placeholder, "pixels": pixels}

    def relevant(self, in_row: NumberInRow) -> NumberInRow:
        """The simplest one at which a picture gets the same markup."""
        if self._numbers:
            return in_row
        return NumberInRow(0, 2) if self.differs_among_others and in_row.among > 1 else ALONE

    def sizing(
        self, size: Size, in_row: NumberInRow, tower_takes: Callable[[Any], bool], outlined: bool
    ) -> Sizing:
        try:
            processed = self.of_size(size, in_row)
            if not (positions := self.positions(processed)):
                raise ValueError("it fills no position")
            # Some towers squeeze a dimension of one away.
            if positions == 1 and not tower_takes(self.of_picture(_blank(size), ALONE).tensors):
                raise ValueError("one position, which is too few for the tower")
        except MemoryError:
            raise
        except Exception as error:  # Each processor has its own limits, and its own way to say so.
            cause = " ".join(str(error).split())[:200]
            raise RowRejected(
                "processor_refuses_picture", f"at {size[0]}x{size[1]} it fails with {cause!a}"
            ) from None
        among_others = self.differs_among_others and in_row.among > 1
        steps = (Step(AMONG_OTHERS, *size),) if among_others else ()
        inputs = self._outline(self.of_size(size, encoded_as(steps))) if outlined else None
        grid, tokens = self.grid(processed, in_row), as_tokens(processed.markup, self.pad)
        return Sizing(steps, {"decoded": size}, grid, positions, tokens, inputs)

    def of_size(self, size: Size, in_row: NumberInRow) -> Processed:
        """Without pixels, where the processor can work on shapes alone."""
        if self._takes_shapes:
            with suppress(
                Exception
            ):  # It looks at pixels, or else it refuses the size again below.
                processed = self.of_picture(_shape_only(size), in_row)
                if not any(_is_small(one) and one.is_meta for one in processed.tensors.values()):
                    return processed
        processed = self.of_picture(_blank(size), in_row)
        self._takes_shapes = False
        return processed

    def of_picture(self, picture: Any, in_row: NumberInRow, **options: Any) -> Processed:
        blank = _shape_only if isinstance(picture, torch.Tensor) else _blank
        pictures = [
            picture if n == in_row.number else blank(_COMPANION) for n in range(in_row.among)
        ]
        texts = [self.placeholder] * len(pictures)
        return self.run(texts, in_row.number, self.processor, images=[pictures], **options)

    def run(
        self, texts: Sequence[str], number: int, processor: Any, ids: bool = True, **inputs: Any
    ) -> Processed:
        """The markup is what becomes of the text with that number."""
        processor = copy.copy(processor)
        processor.tokenizer = listener = _Listener(processor.tokenizer, self._lock, ids)
        tensors = processor(text=[_EDGE.join(["", *texts, ""])], return_tensors="pt", **inputs)
        heard = next(text for text in reversed(listener.texts) if _EDGE in text)
        markup = heard.split(_EDGE)[number + 1]
        return Processed(markup, dict(tensors), listener.adds_special_tokens)

    def positions(self, processed: Processed) -> int:
        return processed.markup.count(self.pad)

    def grid(self, processed: Processed, in_row: NumberInRow) -> Grid:
        if self.gives_grids:
            return tuple(processed.tensors[GRID][in_row.number].tolist())
        return 1, 1, self.positions(processed)

    def _outline(self, processed: Processed) -> dict[str, Any]:
        """Its tensors for pictures as JSON, with the shape alone of pixels and their masks."""
        outlined = {}
        for name, value in processed.tensors.items():
            if isinstance(value, torch.Tensor) and not is_of_text(name):
                small = _is_small(self.probes[0].tensors.get(name, value))
                kept = {"values": value.tolist()} if small else {"shape": list(value.shape)}
                outlined[name] = {"dtype": str(value.dtype).removeprefix("torch."), **kept}
        return outlined

    def vocabulary(self, checkpoint: Checkpoint) -> Vocabulary:
        tokenizer = self.processor.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise refusal(checkpoint, "its tokenizer is not one of the tokenizers library")
        # A row's text must not be able to write the added tokens that frame a picture.
        found = (re.findall(r"<[^<>]+>|\[[^][]+\]", one.markup) for one in self.probes)
        framing = {self.pad, self.placeholder}.union(*found) & tokenizer.get_added_vocab().keys()
        opens = self.probes[0].adds_special_tokens
        ids = tokenizer.encode(self.pad) if opens else [self.pad_id]
        opening = ids[: ids.index(self.pad_id)]
        vocabulary = Vocabulary(checkpoint, sorted(framing), tokenizer, opening)
        if self.pad not in vocabulary.controls:
            raise refusal(checkpoint, f"{self.pad} is no special token of its tokenizer")
        return vocabulary


def as_tokens(markup: str, pad: str) -> MediaTokens:
    run = re.compile(f"(?:{re.escape(pad)})+")
    repeats = tuple(len(found) // len(pad) for found in run.findall(markup))
    return MediaTokens(run.sub(lambda _: pad, markup), pad, repeats)


def is_of_text(name: str) -> bool:
    return name == "attention_mask" or name.endswith(("input_ids", "type_ids"))


def probe_pictures() -> list[Image.Image]:
    """Smooth noise, in each of `PROBE_SIZES`."""
    generator = np.random.default_rng(0)
    noise = (
        generator.integers(256, size=(h // 8, w // 8, 3), dtype=np.uint8) for w, h in PROBE_SIZES
    )
    return [Image.fromarray(a).resize(size) for a, size in zip(noise, PROBE_SIZES, strict=True)]


def _is_small(value: Any) -> bool:
    """Sizes and counts are; pixels and their masks are not."""
    return isinstance(value, torch.Tensor) and not value.is_floating_point() and value.numel() < 256


def _shape_only(size: Size) -> torch.Tensor:
    return torch.empty(3, size[1], size[0], dtype=torch.uint8, device="meta")


def _blank(size: Size) -> Image.Image:
    return Image.new("RGB", size, (200, 100, 50))
