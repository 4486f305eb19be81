"""Sets a transformers processor to resize pictures and write prompts as a cache did."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from mm_assets.chat.jinja import CHATML
from mm_assets.chat.preamble import with_preamble
from mm_assets.checkpoints.processor import RESAMPLING
from mm_assets.encoders.verify import cached_template
from mm_assets.errors import ModelError
from mm_assets.reader import facts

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
    return processor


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

        # An identity leaves out the options that are at their defaults.
        cached, usual = encoder["pixels"], type(images)().to_dict()
        names = (cached.keys() | pixel_identity(processor).keys()) - {"class", "processor"}
        options = {name: cached.get(name, usual.get(name)) for name in names}
        # A mapping there describes another part, such as the one that reads audio.
        own = {n: v for n, v in cached["processor"].items() if not isinstance(v, Mapping)}
        vars(processor).update(own)
    else:
        options = _normalisation(encoder["pixels"]) | _sizes(tokenizer, cache)
    # Left in, these older names would override `size`.
    kept = {n: v for n, v in images.to_dict().items() if n not in ("min_pixels", "max_pixels")}
    processor.image_processor = type(images).from_dict(kept | options)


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
