"""Finds out, from no weights, what a model's tower gives and how its forward takes that back."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mm_assets.encoders.forward.arrival import arriving
from mm_assets.encoders.forward.recipe import FEATURES
from mm_assets.encoders.interface import ALONE, CODES
from mm_assets.encoders.transformers import parts
from mm_assets.encoders.transformers.clips import ClipProcessing
from mm_assets.encoders.transformers.features import as_rows, form_of, modality, run_tower
from mm_assets.encoders.transformers.loading import attempting, refusal
from mm_assets.encoders.transformers.processing import GRID, PROBE_SIZES, Processed, Processing
from mm_assets.encoders.transformers.projector import Recorder, on_input, skipping


def survey(name: str, model: Any, processing: Processing, cut: str) -> dict[str, Any]:
    """`model` is hollow. Gives each output's width, its rows for a position, and the recipe."""

    def refuse(*_: Any) -> None:
        raise refusal(
            name, "its pictures become discrete ids, which its language model's own table embeds"
        )

    for part in parts.language_parts(model).values():
        for module in part.modules():
            module.register_forward_pre_hook(refuse)
    with attempting(name, "running its tower"):
        processed = processing.of_picture(Image.new("RGB", PROBE_SIZES[0], "red"), ALONE)
        run = partial(_run, model, processed)
        output = run()
        rows, positions = as_rows(output), processing.positions(processed)
        if len(rows[CODES]) != positions:
            raise refusal(
                name,
                f"its processor gives a picture {positions} of {processing.pad}, and its tower "
                f"{len(rows[CODES])} rows",
            )
        takes = inspect.signature(model.forward).parameters
        recipe: dict[str, Any] = {
            "pad": processing.pad_id,
            "form": form_of(output),
            "grid": processing.gives_grids and GRID in takes,
            "token_types": _token_types(name, processing.probes, takes),
        }
        if cut == "tower":
            recipe["projectors"] = _first_projectors(name, model, run)
            rows = Recorder(model, recipe["projectors"]).record(run)
    return {
        "widths": {output: some.shape[1] for output, some in rows.items()},
        "rows": {output: len(some) / positions for output, some in rows.items()},
        "recipe": recipe,
    }


def survey_clips(
    name: str, model: Any, clips: ClipProcessing, of_pictures: Mapping[str, Any]
) -> dict[str, Any]:
    """What the recipe gains for clips, whose features must be of the kind that pictures' are."""
    recipe, takes = of_pictures["recipe"], inspect.signature(model.forward).parameters
    with attempting(name, "running its tower on a clip"):
        shape = len(clips.probe.frames), 3, *reversed(clips.probe.size)
        frames = torch.full(shape, 100, dtype=torch.uint8)
        processed = clips.of_frames(frames, clips.probe, clips.asked)
        run = partial(_run, model, processed)
        output = run()
        rows, positions = as_rows(output), processed.markup.count(clips.pad)
        if len(rows[CODES]) != positions:
            raise refusal(name, "its tower gives a clip other rows than its processor has pads")
        if projectors := recipe.get("projectors"):
            if _first_projectors(name, model, run) != projectors:
                raise refusal(name, 'clips pass other projectors than pictures under cut = "tower"')
            rows = Recorder(model, projectors).record(run)
        if {output: some.shape[1] for output, some in rows.items()} != of_pictures["widths"]:
            raise refusal(name, "its tower gives clips other outputs than pictures")
        types, pad_types = dict(recipe["token_types"]), {}
        for argument, pairs in _token_types(name, [processed], takes).items():
            own, known = dict(pairs), dict(types.get(argument, ()))
            if clips.pad_id == recipe["pad"] and own.get(clips.pad_id) != known.get(clips.pad_id):
                pad_types[argument] = own.pop(clips.pad_id, 0)
            types[argument] = [list(pair) for pair in sorted((own | known).items())]
        key = modality(processed.tensors)
        if key != "image" and clips.pad_id == recipe["pad"]:
            key = "image" if _takes_as_pictures(model, processed, output, key) else key
    video = {
        "pad": clips.pad_id,
        "key": key,
        "form": form_of(output),
        "arguments": sorted(clips.small & takes.keys()),
        **({"pad_types": pad_types} if pad_types else {}),
    }
    return {"video": video, "token_types": types}


def _takes_as_pictures(model: Any, processed: Processed, output: Any, key: str) -> bool:
    """Some that fill one pad with either kind can mix the two only if both come as pictures."""
    inputs = {name: one for name, one in processed.tensors.items() if "pixel" not in name}
    with suppress(ValueError, RuntimeError):
        own, other = (arriving(model, inputs | {FEATURES: {k: output}}) for k in (key, "image"))
        return all(torch.equal(one, other[name]) for name, one in own.items())
    return False


def _run(model: Any, processed: Processed) -> Any:
    # Blocks keep their input's shape in most towers, and skipping them is much quicker.
    with suppress(Exception), skipping(parts.tower_blocks(model)):
        return run_tower(model, processed.tensors)
    return run_tower(model, processed.tensors)


def _token_types(
    name: str, probes: Sequence[Processed], takes: Mapping[str, Any]
) -> dict[str, Any]:
    """For each further input with a value for each token, the ids at which it is not 0."""
    found: dict[str, dict[int, int]] = {}
    for probe in probes:
        ids = probe.tensors["input_ids"]
        for argument, values in probe.tensors.items():
            if argument in takes and argument.endswith("type_ids"):
                types = found.setdefault(argument, {})
                pairs = zip(ids[0].tolist(), values[0].tolist(), strict=True)
                if any(types.setdefault(id_, value) != value for id_, value in pairs):
                    raise refusal(name, f"its {argument} do not follow from the token ids")
    return {
        argument: [[id_, value] for id_, value in sorted(types.items()) if value]
        for argument, types in found.items()
    }


def _first_projectors(name: str, model: Any, run: Callable[[], Any]) -> dict[str, str]:
    """Those that the tower feeds, and not another projector, by the name of their stored input."""
    fed: list[str] = []

    def watch(module: str) -> Callable[[Tensor], Tensor]:
        def note(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad and module not in fed:
                fed.append(module)
            return tensor

        return note

    with ExitStack() as stack, torch.enable_grad():
        for module, projector in parts.projectors(model).items():
            stack.enter_context(on_input(projector.requires_grad_(True), watch(module)))
        run()
    if not fed or not parts.tower_blocks(model):
        raise refusal(name, 'no projector was found after its tower, as cut = "tower" needs')
    *earlier, last = fed
    return {CODES: last, **{f"tower_{number}": module for number, module in enumerate(earlier)}}
