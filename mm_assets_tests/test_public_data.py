"""Public example datasets and reported inputs, which lie beside the conformance set."""

import json
import re

import pytest
from PIL import Image
from transformers import AutoProcessor

from mm_assets import collate, open_cache
from mm_assets.errors import ShardError
from mm_assets_tests.kit.chats import MODELS, stock, taught_runs, warnings_of
from mm_assets_tests.kit.project import Project, run_command
from mm_assets_tests.kit.trial import ROWS, Trial

LLAVA_PICTURES = "llava-lmms-finetune/example_data/images"
SIDES = {"chosen": "better_response", "rejected": "worse_response"}
LONG = {"max_sequence_length": 32_768}


@pytest.fixture
def build(conformance, tmp_path):
    def built(source, model=MODELS / "qwen3_vl", **settings):
        if "image_root" in settings:
            settings["image_root"] = conformance.parent / "datasets" / settings["image_root"]
        result = Project(tmp_path, model).build(source=conformance.parent / source, **settings)
        return open_cache(tmp_path / "store"), result

    return built


@pytest.fixture(scope="module")
def tokenizer():
    return AutoProcessor.from_pretrained(MODELS / "qwen3_vl").tokenizer


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "uniar"])
@pytest.mark.parametrize(
    ("folder", "settings", "rows", "uses", "rejected"),
    [
        ("llamafactory", {}, 30, None, []),
        ("llava-lmms-finetune", {"image_root": LLAVA_PICTURES}, 7, 6, []),
        (
            "xtuner-internvl-openai",
            {"image_placeholder": "<IMG_CONTEXT>"},
            66,
            88,
            ["unknown_role"] * 12,
        ),
        # Two of its rows are longer than the tiny Idefics3's context.
        ("xcomposer", {"image_placeholder": "<ImageHere>", **LONG}, 6, 6, []),
        ("webdataset-cc12m", {}, 6, 6, []),
        ("captions-data-juicer", {"image_placeholder": "<__dj__image>"}, 6, 6, []),
        (
            "preference-align-anything",
            {
                "columns": SIDES,
                "image_root": "preference-align-anything/projects/janus",
            },
            4,
            4,
            [],
        ),
    ],
)
def test_a_public_dataset_builds_as_it_is(build, family, folder, settings, rows, uses, rejected):
    cache, result = build(f"datasets/{folder}", MODELS / family, **settings)
    assert (len(cache), cache.rejects["reason"].tolist(), result["warnings"]) == (
        rows,
        rejected,
        [],
    )
    assert uses in (None, cache.manifest["images"].sum())
    typed = json.dumps([item["messages"] for item in cache])
    assert not re.search("<[^<> ]*(image|img)[^<> ]*>", typed, re.IGNORECASE)


def test_the_error_suggests_the_picture_root(build):
    with pytest.raises(ShardError, match=rf"set image_root=\S+/{LLAVA_PICTURES}"):
        build("datasets/llava-lmms-finetune")


@pytest.mark.parametrize(
    ("folder", "taught", "rejected"),
    [
        (
            "placeholder-count",
            [["red"]],
            [
                "2 <image> placeholders, and 1 picture",
                "1 <image> placeholder, and 2 pictures",
                "1 <image> placeholder, and 0 pictures",
            ],
        ),
        ("text-only-rows", [["red"], ["orange"], ["blue"], ["black"]], []),
        ("system-per-row", [["rouge"], ["rot"], ["rojo"]], []),
        ("label-masking", [["red", "round"], ["red"], ["red"], ["red"]], []),
        ("eos-is-pad", [["red"], ["It is a red disc on a white ground.", "Yes."]], []),
        ("base64", [["red"]] * 4, []),
        ("nan-cells", [["red"], ["orange"]], ["missing, null or blank"] * 2),
        ("picture-root", [["red"]] * 2, []),
        ("picture-formats", [["red"]] * 5, ["HEIC"]),
    ],
)
def test_a_reported_input_gives_its_result(build, tokenizer, folder, taught, rejected):
    cache, _ = build(f"reported/{folder}")
    batch, _ = collate(list(cache), tokenizer.eos_token_id)
    expected = [[f"{reply}<|im_end|>" for reply in row] for row in taught]
    assert [taught_runs(tokenizer, labels) for labels in batch["labels"]] == expected
    assert all(w in detail for w, detail in zip(rejected, cache.rejects["detail"], strict=True))
    for picture in (picture for item in cache for picture in cache.images(item)):
        centre = picture.getpixel((picture.width // 2, picture.height // 2))
        assert centre[0] > 180 > 80 > max(centre[1:])
        assert min(picture.getpixel((1, 1))) > 230
    if folder == "system-per-row":
        for item, language in zip(cache, ["French", "German", "Spanish"], strict=True):
            assert f"system\nReply in {language}." in tokenizer.decode(item["input_ids"])


@pytest.mark.slow
def test_grounding_tokens_are_single_ids(build, conformance):
    names = [f"<|{kind}_{edge}|>" for kind in ("object_ref", "box") for edge in ("start", "end")]
    added = json.loads((conformance / "model/added_tokens.json").read_text())
    cache, result = build("reported/grounding-tokens", conformance / "model")
    assert [name for name in names if added[name] in cache[0]["labels"]] == names
    assert warnings_of(result) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "projector"),
        ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "tower"),
        ("HuggingFaceTB/SmolVLM-500M-Instruct", "projector"),
        ("ibm-granite/granite-docling-258M", "projector"),
    ],
)
def test_released_weights_give_the_loss_of_pixels(tmp_path, name, cut):
    options = {"do_image_splitting": False}
    trial = Trial(tmp_path, name, ROWS[:3], options, image_splitting=False, cut=cut)
    trial.require_equal()
    trial.cache.verify(tokenizer=AutoProcessor.from_pretrained(name), model=name)


@pytest.mark.slow
def test_llama_factorys_demo_builds_on_smolvlms_real_weights(conformance, tmp_path):
    name, data = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        conformance.parent / "datasets/llamafactory/data",
    )
    options = ["--source", data / "mllm_demo.json", "--model", name, "--set=image_splitting=false"]
    run_command("build", *options, cwd=tmp_path)
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    cache = open_cache(tmp_path / ".mm-assets")
    for item, row in zip(cache, json.loads((data / "mllm_demo.json").read_text()), strict=True):
        pictures, messages = (Image.open(data / path) for path in row["images"]), []
        for message in row["messages"]:
            first, *rest = message["content"].split("<image>")
            parts = [first, *(part for text in rest for part in (next(pictures), text))]
            messages.append((message["role"], *filter(None, parts)))
        assert item["input_ids"].tolist() == stock(processor, messages)["input_ids"][0].tolist()
        replies = [f" {m['content']}<end_of_utterance>" for m in row["messages"][1::2]]
        assert taught_runs(processor.tokenizer, item["labels"]) == replies
