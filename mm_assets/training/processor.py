"""Sets a transformers processor to choose frames, resize and write prompts as a cache did."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mm_assets.chat.jinja import CHATML
from mm_assets.chat.preamble import with_preamble
from mm_assets.checkpoints.processor import RESAMPLING
from mm_assets.encoders.verify import cached_template
from mm_assets.errors import ModelError
from mm_assets.reader import facts
from mm_assets.wording import counted

if TYPE_CHECKING:
    from mm_assets.reader.cache import Cache

P = TypeVar("P")
_log = logging.getLogger("mm_assets")


def match_processor(processor: P, cache: Cache) -> P:
    """Changes `processor` in place and returns it. Save it beside the model that `cache` trains."""
    if not hasattr(processor, "image_processor"):
        raise ModelError(
            f"A {type(processor).__name__} does not resize pictures. Give match_processor what "
            "AutoProcessor.from_pretrained returns."
        )
    cache.verify(tokenizer=processor)
    _match_pixels(processor, cache)
    _match_template(processor, facts.contracts_of(cache)["tokenizer"].identity["render"])
    if facts.has_clips(cache):
        _match_clips(processor, cache)
    return processor


def _match_clips(processor: Any, cache: Cache) -> None:
    from mm_assets.encoders.transformers.frames import set_sampling, unit_of
    from mm_assets.encoders.transformers.identity import video_identity

    contracts, videos = facts.contracts_of(cache), getattr(processor, "video_processor", None)
    if videos is None:
        raise ModelError(
            "The cache has clips, and the processor has no video processor. Load the processor of "
            "the model that the cache was built for."
        )
    cached = contracts["encoder"].details["video"]
    options = _options(processor, videos, cached["processor"], video_identity(processor))
    processor.video_processor = videos = _remade(videos, options)
    vars(videos).update({n: v for n, v in cached["sampling"].items() if hasattr(videos, n)})
    set_sampling(videos, None, None)
    if (most := cached["sampling"]["most"]) and videos.fps:
        _keep_cap(videos, max(most, unit_of(videos)), facts.clip_seconds(cache))
    render = contracts["tokenizer"].identity["render"]
    swaps = cached["template_sha256"] != render.get("template_sha256", cached["template_sha256"])
    if swaps and render.get("system_prompt"):
        _log.warning(
            "%s takes a template of its own for a chat with a clip, so the saved processor cannot "
            "add the cache's system_prompt to one. Give such a chat that system turn yourself.",
            type(processor).__name__,
        )


def _keep_cap(videos: Any, most: int, seconds: np.ndarray) -> None:
    """Some samplers take a rate or a count, and no cap. They get the one that more clips had."""
    from mm_assets.encoders.transformers.frames import choose_frames, metadata

    long = metadata(100 * most, 10 * videos.fps, (1, 1))
    if len(choose_frames(videos, long, None)[0]) <= most:
        return
    at_rate = np.floor(seconds * videos.fps)
    capped, shorter = int((at_rate > most).sum()), int((at_rate < most).sum())
    if capped >= max(shorter, 1):
        videos.fps, videos.num_frames = None, most
    if capped and shorter:
        _log.warning(
            "%s takes a rate or a number of frames, and not both. The saved one takes %s, which "
            "gives the clips of %s other frames than the cache has.",
            type(videos).__name__,
            f"{videos.fps} frames a second" if videos.fps else f"{most} frames",
            counted(min(capped, shorter), "sample"),
        )


def _match_template(processor: Any, render: Mapping[str, Any]) -> None:
    source = CHATML if render.get("template") == "chatml" else cached_template(processor, render)
    if source is None:
        raise ModelError(
            "The processor lacks the chat template that the cache was rendered with. Load the "
            "processor of the model that the cache was built for."
        )
    template = with_preamble(source, render, processor.tokenizer.special_tokens_map)
    # Both save to one file, and a server may read either.
    for owner in (processor, processor.tokenizer):
        named = owner.chat_template
        owner.chat_template = named | {"default": template} if isinstance(named, dict) else template


def _match_pixels(processor: Any, cache: Cache) -> None:
    contracts, images = facts.contracts_of(cache), processor.image_processor
    encoder, tokenizer = contracts["encoder"].identity, contracts["tokenizer"].identity
    if "cut" in encoder:
        from mm_assets.encoders.transformers.identity import pixel_identity

        options = _options(processor, images, encoder["pixels"], pixel_identity(processor))
    else:
        options = _normalisation(encoder["pixels"]) | _sizes(tokenizer, cache)
    processor.image_processor = _remade(images, options)


def _options(
    processor: Any, part: Any, cached: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that give `part` the cached identity. `processor` is given its own share."""
    # A mapping there describes another part, such as the one that reads audio.
    own = {n: v for n, v in cached["processor"].items() if not isinstance(v, Mapping)}
    vars(processor).update(own)
    # An identity leaves out the options that are at their defaults.
    names, usual = (cached.keys() | given.keys()) - {"class", "processor"}, type(part)().to_dict()
    return {name: cached.get(name, usual.get(name)) for name in names}


def _remade(part: Any, options: Mapping[str, Any]) -> Any:
    # Left in, these older names would override `size`.
    kept = {n: v for n, v in part.to_dict().items() if n not in ("min_pixels", "max_pixels")}
    return type(part).from_dict(kept | dict(options))


def _normalisation(pixels: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
        "resample": next(n for n, name in RESAMPLING.items() if name == pixels["resample"]),
        "rescale_factor": pixels["rescale"],
        "image_mean": pixels["mean"],
        "image_std": pixels["std"],
    }


def _sizes(tokenizer: Mapping[str, Any], cache: Cache) -> dict[str, Any]:
    sizes = tokenizer["processor"]
    if "tile_size" in sizes:
        return {
            "do_image_splitting": sizes["image_splitting"],
            "size": {"longest_edge": sizes["longest_edge"]},
            "max_image_size": {"longest_edge": sizes["tile_size"]},
        }
    least, most = sizes["min_pixels"], sizes["max_pixels"]
    if cap := facts.long_edge_cap(cache):
        most = min(most, max(least, cap**2))
        _log.warning(
            "The cache's profile, legacy_cap_qwen, shrinks pictures to a long edge of %d, which "
            "no processor can be set to do. This one is bounded to %d pixels, the nearest that it "
            "can. For the cache's very sizes, shrink pictures first, or build with profile = "
            '"checkpoint".',
            *(cap, most),
        )
    return {"size": {"shortest_edge": least, "longest_edge": most}}
