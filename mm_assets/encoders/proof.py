"""Proves on a few conversations that a model gets from cached features what it gets from pixels.

One side is transformers alone: the checkpoint's processor, tower and projector. The other is the
code that builds a cache and trains from it. The language model is cut down to a made-up embedding
table, and every tensor that it is called with must be the same from both.

A first pass runs few of the tower's blocks. Only where that leaves any doubt does the whole tower
run, and then it decides.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm_assets.chat.template import ChatTemplate
from mm_assets.conversation import Conversation, Media, Message
from mm_assets.encoders.forward.arguments import forward_arguments
from mm_assets.encoders.forward.arrival import arriving
from mm_assets.encoders.interface import CODES, PICTURES, RECIPE, Sizing
from mm_assets.encoders.pixels.recipes import apply_steps
from mm_assets.encoders.qwen.geometry import QwenGeometry
from mm_assets.encoders.thinning import Thinning
from mm_assets.encoders.transformers import parts
from mm_assets.encoders.transformers.encoder import AnyEncoder
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.encoders.transformers.features import placed
from mm_assets.encoders.transformers.loading import attempting, refusal
from mm_assets.encoders.transformers.processing import probe_pictures
from mm_assets.errors import ModelError, RowRejected
from mm_assets.settings.fields import Settings

TOLERANCE = 1e-3
"""Of an error's norm over the tensor's. Both sides compute in float32."""
_ROUNDING = 1e-5
"""What a thinned tower must keep to, since a fault has fewer blocks to grow in."""
_SIDES_SHARE = ("cut", "profile", "min_pixels", "max_pixels", "image_splitting", "chat_template")
_ACTION = "the proof that features equal pixels"
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBES = (
    ((), ["Say a number."], "It is 12."),
    ((0,), [0, "What is it?"], "A stripe, 4 times as wide as high."),
    ((1, 0), ["First ", 0, " and then\n", 1, "Which is wider?"], "The second."),
)
"""Which of the two pictures each shows, the user's turn, and the reply. That is not taught, since a
taught one may get an opening and a stop token that the stock template does not write."""
_CLIP = Media("", kind="video", width=100, height=60, frames=61, fps=10.0)
_CLIP_SETTINGS: dict[str, Any] = {
    "video_fps": 0.7,
    "video_max_frames": 4,
    "max_vision_patch_tokens": 1,
}
"""Few frames, seconds apart, at a rate that nothing assumes. They pass the tower in pieces."""


@dataclass(frozen=True)
class _Probe:
    conversation: Conversation
    pictures: list[Any]
    """For a clip, all of its frames."""
    sizings: list[Sizing]
    ids: Tensor
    features: list[dict[str, Tensor]] = field(default_factory=list)


def prove(built: AnyModel, clips: bool = False) -> dict[str, Any]:
    """What was measured. Raises `ModelError` if the two sides differ."""
    checkpoint = built.checkpoint
    shared = [name for name in _SIDES_SHARE if name in (*built.honours, "profile")]
    chosen = built.settings.pick(*shared, "template_date", "template_variables")
    settings = Settings(**chosen | _CLIP_SETTINGS, precision="float32")
    family = AnyModel(checkpoint, settings)
    probes = _probes(family, family.template())
    processor = family.processing().processor
    own = processor.chat_template if settings.chat_template == "checkpoint" else None
    source = _dated(own if isinstance(own, str) else family.template_source(), settings)
    with attempting(_name(family), _ACTION):
        stock = [_stock_inputs(processor, one, source, settings) for one in probes]
        if clips:
            probes.append(_clip_probe(family))
            stock.append(_stock_clip_inputs(family, probes[-1]))
        for probe, inputs in zip(probes, stock, strict=True):
            if inputs["input_ids"][0].tolist() != probe.ids.tolist():
                kind = "clips" if _CLIP in probe.conversation.media else "pictures"
                raise refusal(
                    checkpoint, f"its processor changes the text around {kind}, so ids would differ"
                )
    # Our own tower shares no block with transformers', so each of its blocks is under test.
    if not isinstance(family.geometry, QwenGeometry):
        with suppress(ModelError):
            measured = _measure(family, probes, stock, thinning := Thinning())
            if max(measured["error"], measured.get("gradient_error", 0)) <= _ROUNDING:
                return measured | {"blocks": thinning.counts()}
    return _measure(family, probes, stock, None)


def _measure(
    family: AnyModel,
    probes: Sequence[_Probe],
    stock: Sequence[Mapping[str, Any]],
    thinning: Thinning | None,
) -> dict[str, Any]:
    probes = _encoded(family, probes, thinning)
    model = family.skeleton().load(torch.float32, "cpu", language=None)
    thinned = thinning.of(parts.tower_blocks(model)) if thinning else nullcontext()
    with attempting(_name(family), _ACTION), thinned:
        return {"passed": True, **_compare(family, model, probes, stock)}


def _name(family: AnyModel) -> str:
    return str(family.checkpoint) + ' with cut = "tower"' * (family.settings.cut == "tower")


def _dated(template: str, settings: Settings) -> str:
    """transformers' clock cannot be set, so the date is written into its copy of the template."""
    day = date.fromisoformat(settings.template_date)
    return _CLOCK.sub(lambda call: json.dumps(day.strftime(call[2])), template)


def _probes(family: AnyModel, template: ChatTemplate) -> list[_Probe]:
    both, probes = probe_pictures(), []
    for shown, asked, reply in _PROBES:
        pictures = [both[number] for number in shown]
        media = [Media("", width=one.width, height=one.height) for one in pictures]
        probes.append(_probe(family, template, asked, reply, media, pictures))
    return probes


def _clip_probe(family: AnyModel) -> _Probe:
    shape = _CLIP.frames, _CLIP.height // 10, _CLIP.width // 10, 3
    noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    frames, asked = noise.repeat(10, 1).repeat(10, 2), ["Look at ", 0, "What happens?"]
    return _probe(family, family.template(clips=True), asked, "It flickers.", [_CLIP], [frames])


def _probe(
    family: AnyModel,
    template: ChatTemplate,
    asked: Sequence[Any],
    reply: str,
    media: Sequence[Media],
    pictures: list[Any],
) -> _Probe:
    messages = Message("user", tuple(asked)), Message("assistant", (reply,))
    conversation = Conversation(messages, tuple(media))
    try:
        sizings = family.sizings(conversation, family.geometry.caps[0])
        rendered = template.render(conversation, [sizing.tokens for sizing in sizings])
    except RowRejected as why:
        raise refusal(family.checkpoint, f"a plain conversation fails ({why.detail})") from None
    return _Probe(conversation, pictures, sizings, torch.from_numpy(rendered.input_ids).long())


def _encoded(family: AnyModel, probes: Sequence[_Probe], thinning: Thinning | None) -> list[_Probe]:
    """With the features that a build would store."""
    of_pictures = family.load_encoder("cpu")
    encoder = family.with_clips(of_pictures, "cpu")
    thinned = thinning.of(cast(AnyEncoder, of_pictures).blocks) if thinning else nullcontext()
    encoded: dict[Any, dict[str, Tensor]] = {}

    def features(picture: Any, media: Media, sizing: Sizing) -> dict[str, Tensor]:
        if (key := (id(picture), sizing.steps, sizing.grid)) not in encoded:
            request = sizing.request(media, family.settings.decode)
            loaded = picture[list(request.parameters["frames"])] if sizing.clip else picture
            with attempting(family.checkpoint, "running its tower"):
                rows = encoder.encode([encoder.prepare(loaded, request)], [request])
            encoded[key] = {name: some.clone() for name, some in rows.items()}
        return encoded[key]

    with thinned:
        found = [[*map(features, p.pictures, p.conversation.media, p.sizings)] for p in probes]
    if not all(rows.isfinite().all() for one in encoded.values() for rows in one.values()):
        raise refusal(family.checkpoint, "its vision tower gives values that are not finite")
    return [replace(probe, features=own) for probe, own in zip(probes, found, strict=True)]


def _stock_inputs(
    processor: Any, probe: _Probe, template: str | None, settings: Settings, **options: Any
) -> dict[str, Any]:
    def part(value: str | int) -> dict[str, Any]:
        if isinstance(value, str):
            return {"type": "text", "text": value}
        if probe.sizings[value].clip:
            return {"type": "video", "video": probe.pictures[value]}
        picture = apply_steps(probe.pictures[value], probe.sizings[value].steps)
        return {"type": "image", "image": picture}

    messages = probe.conversation.messages
    chat = [{"role": one.role, "content": list(map(part, one.parts))} for one in messages]
    asked = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    asked |= {"processor_kwargs": options} if options else {}
    inputs = processor.apply_chat_template(chat, template, **settings.template_variables | asked)
    return placed(inputs, torch.device("cpu"), torch.float32)


def _stock_clip_inputs(family: AnyModel, probe: _Probe) -> dict[str, Any]:
    """The processor gets every frame, and chooses its own template, as it does at inference."""
    clips, settings, (sizing,) = family.clips(), family.settings, probe.sizings
    facts: dict[str, Any] = {"total_num_frames": 61, "fps": 10.0, "duration": 6.1}
    options: dict[str, Any] = {"video_metadata": [facts | {"width": 100, "height": 60}]}
    if sizing.unusual and sizing.clip:  # Its sampler cannot be brought to give so few.
        chosen = options["video_metadata"][0]["frames_indices"] = list(sizing.clip.frames)
        probe = replace(probe, pictures=[probe.pictures[0][chosen]])
        options["do_sample_frames"] = False
    dated = _dated(clips.template, settings)
    is_own = settings.chat_template == "checkpoint" and dated == clips.template
    return _stock_inputs(clips.processor, probe, None if is_own else dated, settings, **options)


def _compare(
    family: AnyModel, model: Any, probes: Sequence[_Probe], stock: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    name = _name(family)

    def from_cache(some: Sequence[_Probe], negated: str = "") -> dict[str, Tensor]:
        features = [one for probe in some for one in probe.features]
        rows = {n: torch.cat([one[n] for one in features]) for n in features[0]} if features else {}
        rows = {output: -one if output == negated else one for output, one in rows.items()}
        codes = rows.pop(CODES, torch.empty(0))
        return arriving(model, forward_arguments(model, _batch(family, some), codes, rows))

    def require(error: float, what: str) -> float:
        if not error <= TOLERANCE:
            raise refusal(name, f"features give its {what} than pixels do")
        return error

    trained = []
    if family.settings.cut == "tower":
        trained = [
            w for p in parts.projectors(model).values() for w in p.requires_grad_().parameters()
        ]
    expected = [arriving(model, inputs) for inputs in stock]
    found = [from_cache([probe]) for probe in probes]
    errors = list(map(_distance, expected, found))
    together = from_cache(probes)["inputs_embeds"]
    for row, alone in zip(together, (one["inputs_embeds"][0] for one in expected), strict=True):
        errors.append(_distance({"": alone}, {"": row[: len(alone)]}))
    error = require(float(np.max(errors)), "language model other inputs")
    # The last probe with pictures, and any with a clip.
    last = range(len(_PROBES) - 1, len(probes))
    wrong = min(
        _distance(expected[n], from_cache([probes[n]], one)) for n in last for one in family.outputs
    )
    if not wrong > 100 * error:
        raise refusal(name, "its language model gets the same from wrong features")
    measured = {"conversations": len(probes), "error": error, "error_of_wrong_features": wrong}
    if trained:
        gaps = [_distance(*(_gradients(s[n], trained) for s in (expected, found))) for n in last]
        measured["gradient_error"] = require(float(np.max(gaps)), "projector other gradients")
    return measured


def _batch(family: AnyModel, probes: Sequence[_Probe]) -> dict[str, Any]:
    sizings = [sizing for probe in probes for sizing in probe.sizings]
    vocabulary = family.vocabulary()
    pad = vocabulary.token_id(vocabulary.named["pad_token"]) or 0
    pictures = [
        {"kind": "video" if one.clip else "image", "inputs": one.inputs, "positions": one.positions}
        for one in sizings
    ]
    return {
        "input_ids": pad_sequence([one.ids for one in probes], True, pad),
        "attention_mask": pad_sequence([torch.ones_like(one.ids) for one in probes], True),
        "image_grid_thw": torch.tensor([sizing.grid for sizing in sizings if not sizing.clip]),
        RECIPE: family.recipe(),
        PICTURES: json.dumps(pictures),
    }


def _distance(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> float:
    """The worst tensor's. Whole numbers must be equal."""
    if not expected or expected.keys() != found.keys():
        return 1.0
    distances = []
    for name, wanted in expected.items():
        if wanted.shape != found[name].shape or not wanted.is_floating_point():
            distances.append(float(not torch.equal(wanted.long(), found[name].long())))
        else:
            a, b = (
                tensor.detach().double().nan_to_num(neginf=-1e30)
                for tensor in (wanted, found[name])
            )
            distances.append(float((a - b).norm() / a.norm().clamp(min=1e-30)))
    return float(np.max(distances))


def _gradients(arrived: Mapping[str, Tensor], weights: Sequence[Tensor]) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    live = [arrived[name] for name in sorted(arrived) if arrived[name].requires_grad]
    directions = [torch.randn(tensor.shape, generator=generator) for tensor in live]
    gradients = torch.autograd.grad(live, weights, directions, materialize_grads=True)
    return {"": torch.cat([gradient.flatten() for gradient in gradients])}
