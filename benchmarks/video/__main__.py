"""Clips a second from file to store, and memory against a clip's length.

`speed` times whole processes from an empty store, in alternating pairs. Both sides decode a minute
of 720p for each row, prepare the frames that the model's processor chooses, tokenise the row and
store zeros for features. The token counts must agree. `datasets.map` has a process for each core,
and hashes, validates and proves nothing.

`memory` builds one clip of a minute and one of ten minutes, with 60 frames chosen from each. It
reports the peak of the resident memory of the build and its decoders together.
"""

import argparse
import math
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from benchmarks.encoding.builds import run_module
from benchmarks.video.footage import write_source
from mm_assets import open_cache
from mm_assets.reader.facts import contracts_of
from mm_assets.threads import core_count
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.tiny import write_tiny

_SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def _model(name: str, folder: Path) -> str:
    """Its tower is tiny, so that it costs nothing in the proof either."""
    if name == "smolvlm2":
        config = AutoConfig.from_pretrained(_SMOLVLM2)
        narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        config.vision_config.update(narrow | {"num_hidden_layers": 1})
        config.text_config.num_hidden_layers = 1
        model = AutoModelForImageTextToText.from_config(config)
        for part in (model, AutoProcessor.from_pretrained(_SMOLVLM2)):
            part.save_pretrained(folder / "model")
        return str(folder / "model")

    def as_released(config: dict) -> None:
        config["video_processor"]["size"] = {"shortest_edge": 4096, "longest_edge": 25_165_824}

    model = write_tiny("qwen3_vl", folder / "model")
    edit_json(model / "processor_config.json", as_released)
    return str(model)


def _build(source: Path, model: str, out: Path, *settings: str) -> tuple[float, int, int, int]:
    """Seconds, tokens, values at each position, and frames of the first clip."""
    settings += ("device=cpu", "max_sequence_length=32768")
    options = ["--source", source, "--model", model, "--store", out, "--json"]
    options += [f"--set={one}" for one in settings]
    run = run_module("benchmarks.video.null_tower", "build", *options, folder=out.parent)
    cache = open_cache(out, "all")
    if len(cache) != len(list(source.glob("*.mp4"))):
        raise RuntimeError(f"Rows were rejected:\n{cache.rejects}")
    outputs = contracts_of(cache)["encoder"].identity["outputs"].values()
    width = sum(math.prod(one["shape"]) for one in outputs)
    frames = len(cache[0]["preprocessing"]["videos"][0]["frames"])
    tokens = int(cache.manifest["sequence_length"].sum())
    shutil.rmtree(out)
    return run.seconds, tokens, width, frames


def speed(folder: Path, model: str, options: argparse.Namespace) -> None:
    source = write_source(folder / "source", options.clips, 60, options.gop)
    out, pairs = folder / "out", []
    for _ in range(options.pairs):
        seconds, tokens, width, frames = _build(source, model, out)
        plain = run_module("benchmarks.video.plain", source, model, out, str(width))
        shutil.rmtree(out)
        if tokens != int(plain.printed):
            raise RuntimeError(f"We made {tokens:,} tokens, and the plain way {plain.printed}")
        pairs.append((seconds, plain.seconds))
        print(f"  {seconds:.1f} s; datasets.map {plain.seconds:.1f} s", flush=True)
    ours, theirs = (options.clips / statistics.median(one) for one in zip(*pairs, strict=True))
    ratio = statistics.median(plain / own for own, plain in pairs)
    print(f"{options.clips} clips of {frames} chosen frames on {core_count()} cores", end=": ")
    print(f"{ours:.3f} a second; datasets.map {theirs:.3f}; {ratio:.2f} times.")


def memory(folder: Path, model: str, options: argparse.Namespace) -> None:
    def resident() -> int:
        with suppress(psutil.Error):
            return sum(one.memory_info().rss for one in psutil.Process().children(recursive=True))
        return 0

    def peak(source: Path) -> int:
        with ThreadPoolExecutor(1) as pool:
            most = 0
            build = pool.submit(_build, source, model, folder / "out", "video_max_frames=60")
            while not wait([build], 0.02).done:
                most = max(most, resident())
        if (frames := build.result()[3]) != 60:
            raise RuntimeError(f"{frames} frames were chosen from {source.name} seconds")
        return most

    sources = [write_source(folder / str(s), 1, s, options.gop) for s in (60, 600)]
    pairs = [list(map(peak, sources)) for _ in range(options.pairs)]
    short, long = (statistics.median(one) / 1e6 for one in zip(*pairs, strict=True))
    print(f"One minute: {short:,.0f} MB. Ten minutes: {long:,.0f} MB; {long / short:.2f} times.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.video", description=__doc__)
    parser.add_argument("figure", choices=["speed", "memory"])
    parser.add_argument(
        "--model",
        choices=["smolvlm2", "qwen3_vl"],
        default="smolvlm2",
        help="Whose video processor is used, at its released settings.",
    )
    parser.add_argument("--clips", type=int, default=24)
    parser.add_argument(
        "--gop", type=int, default=250, help="Frames between keyframes: 250 in x264, 30 on a phone."
    )
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mm-assets-bench-") as scratch:
        figure = speed if options.figure == "speed" else memory
        figure(Path(scratch), _model(options.model, Path(scratch)), options)


if __name__ == "__main__":
    main()
