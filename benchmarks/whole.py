"""A whole build to the store, and training steps from it beside stock, with random weights.

On a GPU the models have full size. On a CPU they are tiny, which only shows that the code runs.
"""

import gc
import json
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback

from benchmarks import towers
from mm_assets import building, collate, open_cache, with_cache
from mm_assets.settings.resolution import flag_layer, merge
from mm_assets_tests.kit.tiny.parts import build_config, build_processor
from mm_assets_tests.kit.tiny.recipes import RECIPES

_TEXT = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}
_ROPE = {"rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
_PIXELS = {"size": {"shortest_edge": 256**2, "longest_edge": 2048**2}}
_LAYERS = {"num_hidden_layers": 36, "layer_types": ["full_attention"] * 36}
FULL_SIZE = {
    "qwen2_5_vl": RECIPES["qwen2_5_vl"].but(
        config={"tie_word_embeddings": True},
        text={**_TEXT, **_ROPE, **_LAYERS, "intermediate_size": 11008},
        vision=towers.QWEN2_5,
        images=_PIXELS,
        ids=lambda _: {"text_config": {"vocab_size": 151936}},
    ),
    # Only the tower has full size, since it is not trained.
    "qwen3_vl": RECIPES["qwen3_vl"].but(
        text={**_TEXT, **_ROPE, "head_dim": 128}, vision=towers.QWEN3, images=_PIXELS
    ),
}
_SIZES = [(640 + 64 * (n % 9), 480 + 48 * (n % 7)) for n in range(63)]
# The tokenizer gives about a token a byte, so these are as long as a short question and its answer.
_ASKED, _REPLY = "What does picture {} show?", "It shows soft patches of many colours. " * 3
_SECONDS_AT_PEAK, _MOST_PICTURES = 8, 1500
_BATCH, _WARM_STEPS, _TIMED_STEPS, _PAIRS = 4, 2, 6, 3


class Project:
    """A checkpoint, rows of one picture each, and their store."""

    def __init__(self, model_type: str, device: str, folder: Path) -> None:
        self.model_type, self.device = model_type, device
        self.model, self.source, self.store = (folder / n for n in ("model", "source", "store"))
        self.source.mkdir()
        self.count = 0
        recipe = (RECIPES if device == "cpu" else FULL_SIZE)[model_type]
        self.processor = build_processor(model_type, recipe, None)
        self.config = build_config(model_type, recipe, self.processor)
        with torch.device(device):
            model = AutoModelForImageTextToText.from_config(self.config, dtype=torch.bfloat16)
        model.save_pretrained(self.model)
        self.processor.save_pretrained(self.model)

    def picture(self, number: int) -> Path:
        return self.source / f"{number}.jpg"

    def build(self, more: int) -> float:
        """Adds rows, and gives the seconds from their files to a release."""

        def write(number: int) -> None:
            self.picture(number).write_bytes(towers.jpeg(_SIZES[number % len(_SIZES)], number))

        with ThreadPoolExecutor() as pool:
            list(pool.map(write, range(self.count, self.count + more)))
        self.count += more
        rows = (
            {"prompt": f"<image>{_ASKED.format(n)}", "completion": _REPLY, "images": [f"{n}.jpg"]}
            for n in range(self.count)
        )
        (self.source / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        flags = {name: str(getattr(self, name)) for name in ("source", "model", "store", "device")}
        started = time.perf_counter()
        result = building.build(lambda: merge([flag_layer(flags)], None), history=False)
        seconds = time.perf_counter() - started
        if result["images_encoded"] != more:
            raise RuntimeError(f"The build encoded {result['images_encoded']} of {more} pictures")
        return seconds

    def load(self) -> Any:
        kind = towers.working_type(self.device)
        return AutoModelForImageTextToText.from_pretrained(self.model, dtype=kind)


def check_build(project: Project, peak: float) -> bool:
    """The second build is timed, since the first proves the model."""
    few, config = _BATCH * (_WARM_STEPS + _TIMED_STEPS), project.config.vision_config
    first = project.build(few)
    each = towers.qwen_flops(config, (1, 48, 64))
    more = min(_MOST_PICTURES, round(_SECONDS_AT_PEAK * peak / each))
    seconds = project.build(few if project.device == "cpu" else max(few, more))
    cache = open_cache(project.store, "all")
    new = [item for item in cache if item["source"]["row"] >= few]
    grids = (tuple(item["image_grid_thw"][0].tolist()) for item in new)
    rate = sum(towers.qwen_flops(config, grid) for grid in grids) / seconds
    right, verdict = towers.verdict(*_features(project, new[-4:]))
    print(
        f"A whole {project.model_type} build of {len(new):,} pictures, with the loading of its "
        f"tower: {len(new) / seconds:.1f} a second; {rate / 1e9:,.0f} GFLOP/s, {rate / peak:.0%} "
        f"of the peak. A first build of {few} took {first:.0f} s. {verdict}",
        flush=True,
    )
    return right


@torch.no_grad()
def _features(project: Project, items: Sequence[Any]) -> list[torch.Tensor]:
    """From the store, from the stock tower, and from that in float32."""
    pictures = [Image.open(project.picture(item["source"]["row"])) for item in items]
    inputs = project.processor.image_processor(pictures, return_tensors="pt").to(project.device)
    tower = project.load().model.visual.to(project.device)
    found = [collate(items, 0)[1].as_subclass(torch.Tensor)]
    for _ in range(2):
        output = tower(inputs.pixel_values.to(tower.dtype), inputs.image_grid_thw)
        found.append(output.pooler_output.cpu())
        tower.float()
    return found


def check_steps(project: Project) -> bool:
    """Both sides are TRL's `SFTTrainer` with its defaults and LoRA, on the same rows in order."""
    pairs = [[_train(project, cached) for cached in (False, True)] for _ in range(_PAIRS)]
    stock, ours = (statistics.median(pair[side][0] for pair in pairs) for side in (0, 1))
    gain = statistics.median(pixels[0] / cache[0] for pixels, cache in pairs)
    if not all(torch.equal(pixels[1], cache[1]) for pixels, cache in pairs):
        raise RuntimeError("The two trainers began on different tokens")
    print(
        f"A {project.model_type} LoRA step of {_BATCH} rows: {ours:.3f} s from the cache and "
        f"{stock:.3f} s from pixels, so {gain:.2f} times as fast.",
        flush=True,
    )
    return True


def _train(project: Project, cached: bool) -> tuple[float, torch.Tensor]:
    """Seconds a step, with the loading of its batch, and the first batch's ids."""
    from peft import LoraConfig
    from transformers import PrinterCallback
    from trl import SFTConfig, SFTTrainer

    on_cpu, ends = project.device == "cpu", []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if not on_cpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    gc.collect()  # The last trainer, whose model would stay on the device.
    cache = open_cache(project.store, "all")
    args = SFTConfig(
        str(project.store.parent / "run"),
        max_steps=_WARM_STEPS + _TIMED_STEPS,
        per_device_train_batch_size=_BATCH,
        activation_checkpointing=False,  # Or stock takes gradients through its frozen tower.
        dataloader_num_workers=1 if on_cpu else 4,
        train_sampling_strategy="sequential",
        max_length=None,
        use_cpu=on_cpu,
        bf16=towers.working_type(project.device) == torch.bfloat16,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = (with_cache(SFTTrainer) if cached else SFTTrainer)(
        model=project.load(),
        args=args,
        train_dataset=cache if cached else _pixel_rows(project, cache, args.max_steps * _BATCH),
        processing_class=AutoProcessor.from_pretrained(project.model),
        peft_config=LoraConfig(r=16, target_modules=r".*language_model.*_proj"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    first = next(iter(trainer.get_train_dataloader()))
    trainer.train()
    seconds = (ends[-1] - ends[_WARM_STEPS - 1]) / _TIMED_STEPS
    return seconds, first["input_ids"].cpu()


def _pixel_rows(project: Project, cache: Any, count: int) -> Any:
    import datasets

    datasets.disable_progress_bars()
    rows = [
        {
            "prompt": [{"role": "user", "content": _ASKED.format(number)}],
            "completion": [{"role": "assistant", "content": _REPLY}],
            "images": [str(project.picture(number))],
        }
        for number in (cache[index]["source"]["row"] for index in range(count))
    ]
    return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
