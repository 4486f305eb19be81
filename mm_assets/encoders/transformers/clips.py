"""Runs a checkpoint's processor on one clip, and reads off what stands for it in the text."""

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mm_assets.conversation import Media
from mm_assets.encoders.interface import ALONE, Clip, Size, Sizing, Step
from mm_assets.encoders.transformers.frames import (
    choose_frames,
    metadata,
    sampling_of,
    set_sampling,
    unit_of,
)
from mm_assets.encoders.transformers.identity import video_identity
from mm_assets.encoders.transformers.loading import attempting, refusal
from mm_assets.encoders.transformers.processing import (
    PROBE_SIZES,
    Processed,
    Processing,
    as_tokens,
    is_of_text,
)
from mm_assets.errors import RowRejected
from mm_assets.io.digests import digest_bytes, digest_json
from mm_assets.settings.fields import Settings
from mm_assets.threads import once

_GRID = "video_grid_thw"
_PROBE_SIZE = (100, 60)
_ARITHMETIC = (Tensor.sub, Tensor.div, Tensor.__sub__, Tensor.__truediv__)
_ASKED = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "?"}]}]


class ClipProcessing:
    """Raises `ModelError` for a model that takes no video. Safe for threads."""

    def __init__(self, name: str, pictures: Processing, settings: Settings, template: str) -> None:
        """`template` is that of rows without a clip."""
        self._pictures, self.processor = pictures, (processor := copy.copy(pictures.processor))
        token = getattr(processor, "video_token", None)
        if not (token and hasattr(processor, "video_processor")):
            raise refusal(name, "it has no video processor")
        self.videos = processor.video_processor = copy.copy(processor.video_processor)
        self._most = settings.video_max_frames
        self.placeholder = str(token)
        self.unit = unit_of(self.videos)
        self.sizing = lru_cache(maxsize=256)(self._sizing)
        with attempting(name, "running its processor on a clip"):
            set_sampling(self.videos, settings.video_fps, settings.video_max_frames)
            self.identity = video_identity(processor)
            self.digest = digest_json(self.identity)
            self.probe = Clip(tuple(range(2 * self.unit)), 8, 2.0, _PROBE_SIZE, self.digest)
            probed = self._of_shape(self.probe)[0]
            own = settings.chat_template == "checkpoint"
            self.template = (own and _swapped_template(processor)) or template
            self.asked: str = processor.apply_chat_template(
                _ASKED, self.template, **settings.template_variables | {"tokenize": False}
            )
            if self.asked.count(self.placeholder) != 1:
                raise refusal(name, "its chat template writes no clip")
            self._widen_placeholder(probed.markup)
            added = processor.tokenizer.get_added_vocab()
            ids = processor.tokenizer.encode(probed.markup, add_special_tokens=False)
            pads = [one for one in (str(token), pictures.pad) if added.get(one) in ids]
            self.pad: str = pads[0] if pads else processor.tokenizer.decode(max(ids, key=ids.count))
            self.pad_id: int = added[self.pad]
        self.small = {
            name
            for name, value in probed.tensors.items()
            if not value.is_meta and value.numel() < 256 and not is_of_text(name)
        }
        """The names of the processor's sizes, counts and times, unlike its pixels and masks."""

    def facts(self) -> dict[str, Any]:
        """All that decides a clip's tokens and features beyond the contracts, as JSON."""
        return {
            "processor": self.identity,
            "sampling": sampling_of(self.videos) | {"most": self._most},
            "template_sha256": digest_bytes(self.template.encode()),
        }

    def choose(self, media: Media, most: int | None) -> tuple[Clip, bool]:
        """And whether the video processor would by itself choose other frames."""
        assert media.fps, "validation gives a clip its rate"
        size, caps = (media.width, media.height), [cap for cap in (most, self._most) if cap]
        whole = metadata(media.frames, media.fps, size)
        frames, unusual = choose_frames(self.videos, whole, min(caps, default=None))
        # Processors pad to a whole unit with the last frame, but some refuse less than one.
        if len(frames) < self.unit:
            frames, unusual = frames + frames[-1:] * (self.unit - len(frames)), True
        return Clip(tuple(frames), media.frames, media.fps, size, self.digest), unusual

    def of_frames(self, frames: Tensor, clip: Clip, text: str = "", **options: Any) -> Processed:
        """`frames` are the chosen ones, as uint8 (frames, 3, height, width).

        Only a `text`, which takes the place of the bare placeholder, is tokenised.
        """
        inputs = {"videos": [frames], "videos_kwargs": _as_chosen([clip]) | options}
        one = self._pictures.run(
            [text or self.placeholder], 0, self.processor, bool(text), **inputs
        )
        return replace(one, tensors={n: t for n, t in one.tensors.items() if isinstance(t, Tensor)})

    @once
    def minds_company(self) -> bool:
        """Whether clips and pictures are written otherwise beside each other, as when numbered."""
        pictures, clip, size = self._pictures, self.probe, PROBE_SIZES[0]
        frames, picture = _blank(clip, "cpu"), Image.new("RGB", size)
        alone = self.of_frames(frames, clip).markup
        expected = [alone, pictures.of_size(size, ALONE).markup, alone]
        texts = [self.placeholder, pictures.placeholder, self.placeholder]
        inputs: dict[str, Any] = {"images": [[picture]], "videos": [frames] * 2}
        with suppress(Exception):  # Each processor that takes no such row fails in its own way.
            options = _as_chosen([clip] * 2)
            run = partial(pictures.run, texts, processor=self.processor, videos_kwargs=options)
            return [run(number, **inputs).markup for number in range(3)] != expected
        return True

    def _sizing(self, clip: Clip) -> Sizing:
        try:
            processed, steps = self._of_shape(clip)
            if not (positions := processed.markup.count(self.pad)):
                raise ValueError("it fills no position")
        except MemoryError:
            raise
        except Exception as error:  # Each processor has its own limits, and its own way to say so.
            cause, (width, height) = " ".join(str(error).split())[:200], clip.size
            raise RowRejected(
                "processor_refuses_clip",
                f"with {len(clip.frames)} frames of {width}x{height} it fails with {cause!a}",
            ) from None
        count, grids = len(clip.frames), processed.tensors.get(_GRID, ())
        grid = tuple(grids[0].tolist()) if len(grids) == 1 else (count, 1, positions // count)
        inputs = {
            name: {"dtype": str(value.dtype).removeprefix("torch.")}
            | ({"values": value.tolist()} if name in self.small else {"shape": list(value.shape)})
            for name, value in processed.tensors.items()
            if not is_of_text(name)
        }
        sizes = {"decoded": clip.size} | ({"final": steps[-1][1:3]} if steps else {})
        tokens = as_tokens(processed.markup, self.pad)
        return Sizing(steps, sizes, grid, positions, tokens, inputs, clip, self.pad_id)

    def _of_shape(self, clip: Clip) -> tuple[Processed, tuple[Step, ...]]:
        """The processor works on shapes alone."""
        with _Resizes(clip.size, len(clip.frames)) as resizes:
            return self.of_frames(_blank(clip, "meta"), clip), resizes.steps()

    def _widen_placeholder(self, markup: str) -> None:
        """A processor may replace the tokens around the clip's own too, as Qwen3-VL's does."""
        token, side = self.placeholder, "(<[^<>]+>)"
        if found := re.search(f"{side}{re.escape(token)}{side}", self.asked):
            self.placeholder = found[0]
            if self._of_shape(self.probe)[0].markup == found[1] + markup + found[2]:
                self.placeholder = token


class _Resizes(TorchFunctionMode):
    """Hears the sizes that a processor takes all frames through, one after the other."""

    def __init__(self, size: Size, frames: int) -> None:
        super().__init__()
        self._sizes, self._frames, self._is_chain = [size], frames, True

    def __torch_function__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is Tensor.cpu and given[0].is_meta:  # Some ask NumPy for a shape.
            return torch.zeros((), dtype=given[0].dtype).expand(given[0].shape)
        if function in _ARITHMETIC and given[0].is_meta and isinstance(given[1], Tensor):
            given = given[0], given[1].to("meta")  # Such as a mean, which is made on the CPU.
        result = function(*given, **named or {})
        if function is torch.nn.functional.interpolate:
            *others, height, width = given[0].shape
            whole = others == [self._frames, 3] and (width, height) == self._sizes[-1]
            self._is_chain &= whole and bool(named.get("antialias"))
            self._sizes.append((result.shape[-1], result.shape[-2]))
        return result

    def steps(self) -> tuple[Step, ...]:
        """None if it does more than that, such as cutting tiles. Otherwise at least one."""
        sizes = self._sizes[1:] or self._sizes
        return tuple(Step("processor", *size) for size in sizes) if self._is_chain else ()


def _blank(clip: Clip, device: str) -> Tensor:
    shape = len(clip.frames), 3, *reversed(clip.size)
    return torch.full((), 100, dtype=torch.uint8, device=device).expand(shape)


def _as_chosen(clips: Sequence[Clip]) -> dict[str, Any]:
    """Unless it is told, a processor samples chosen frames again, at 24 frames a second."""
    told = [metadata(one.length, one.fps, one.size, one.frames) for one in clips]
    return {
        "video_metadata": told,
        "do_sample_frames": False,
        "input_data_format": "channels_first",
    }


def _swapped_template(processor: Any) -> str | None:
    """The one that a processor takes in place of its own when a row has a clip."""
    listening, heard = copy.copy(processor), list[str | None]()

    def hear(template: str | None) -> str:
        heard.append(template)
        return ""

    listening._resolve_chat_template = hear
    listening.apply_chat_template(_ASKED, tokenize=False)
    return heard[0] if heard else None
