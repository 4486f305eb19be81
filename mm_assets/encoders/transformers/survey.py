"""Finds out, from no weights, what a model's tower gives and how its forward takes that back."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mm_assets.encoders.interface import ALONE, CODES
from mm_assets.encoders.transformers import parts
from mm_assets.encoders.transformers.features import as_rows, form_of, run_tower
from mm_assets.encoders.transformers.loading import attempting, refusal
from mm_assets.encoders.transformers.processing import GRID, PROBE_SIZES, Processing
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

        def run() -> Any:
            # Blocks keep their input's shape in most towers, and skipping them is much quicker.
            with suppress(Exception), skipping(parts.tower_blocks(model)):
                return run_tower(model, processed.tensors)
            return run_tower(model, processed.tensors)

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
            "token_types": _token_types(name, processing, takes),
        }
        if cut == "tower":
            recipe["projectors"] = _first_projectors(name, model, run)
            rows = Recorder(model, recipe["projectors"]).record(run)
    return {
        "widths": {output: some.shape[1] for output, some in rows.items()},
        "rows": {output: len(some) / positions for output, some in rows.items()},
        "recipe": recipe,
    }


def _token_types(name: str, processing: Processing, takes: Mapping[str, Any]) -> dict[str, Any]:
    """For each further input with a value for each token, the ids at which it is not 0."""
    found: dict[str, dict[int, int]] = {}
    for probe in processing.probes:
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
