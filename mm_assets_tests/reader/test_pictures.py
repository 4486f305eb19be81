"""`cache.images`, and the two datasets that stand on it."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from qwen_vl_utils import fetch_image
from timm.data import NaFlexMapDatasetWrapper, create_transform
from torch.utils.data import DataLoader
from torchvision.transforms.functional import pil_to_tensor
from transformers import AutoTokenizer

from mm_assets import BagelDataset, ImageDataset, open_cache
from mm_assets.errors import SettingsError, ShardError
from mm_assets_tests.kit.corpus import GRAPH, zebra_row
from mm_assets_tests.kit.project import CHESS_0, MAZE


def opened(row, key):
    return Image.open(io.BytesIO(row[key]["bytes"]))


def test_images_are_what_went_to_the_processor_overlay_included(built):
    cache = open_cache(built.store, "all", configs=[GRAPH])
    row = zebra_row(10, reasoning=11)
    keys = [key for key in row if "_image_" in key]
    expected = [fetch_image({"image": opened(row, key)}) for key in keys]
    assert expected[0].size == (56, 56)
    assert cache.images(cache[0]) == expected
    assert cache.image(0, 11) == expected[11]


def test_a_generated_image_comes_on_its_canvas(project):
    project.write(CHESS_0, [zebra_row(0, size=(64, 32))])
    project.build(profile="understanding_input_grid16_target", target_canvas_size=96)
    cache = open_cache(project.store, "all")
    observed, generated = cache.images(cache[0])
    assert observed.tobytes() == opened(project.rows[CHESS_0][0], "problem_image_1").tobytes()
    assert generated.size == (96, 96)
    assert (np.asarray(generated)[:24] == 128).all()


def test_a_moved_source_is_named_anew_and_a_changed_one_is_refused(project):
    project.build()
    cache = open_cache(project.store, "all")
    expected = cache.images(cache[0])
    project.source = project.source.rename(project.folder / "moved")
    with pytest.raises(ShardError, match=r"Chess/train-0.*open_cache"):
        cache.images(cache[0])
    with pytest.raises(ShardError, match="Chess/train-0"):
        ImageDataset(cache)
    cache = open_cache(project.store, "all", source=project.source)
    assert cache.images(cache[0]) == expected
    project.write(CHESS_0, [zebra_row(seed) for seed in range(70, 74)])
    with pytest.raises(ShardError, match=r"Chess/train-0.*open_cache"):
        cache.images(cache[0])
    assert len(cache.images(cache[-1])) == 2


class Resize:
    def __init__(self, size, stride):
        self.size, self.stride = size, stride

    def __call__(self, image):
        return pil_to_tensor(image.resize(self.size))


VAE, VIT = Resize((64, 32), 16), Resize((42, 28), 14)
ASKED, SAID = ("text", 0, 1), ("text", 1, 1)
NOISED, CLEAN, SEEN = ("vae_image", 1, 0), ("vae_image", 0, 1), ("vit_image", 0, 1)
DRAWN = [NOISED, CLEAN, SEEN]


@pytest.fixture(scope="module")
def tokenizer(standin):
    return AutoTokenizer.from_pretrained(standin)


@pytest.fixture
def bagel(built, tokenizer):
    """Makes the sample of a row whose first two generated images have no text between them."""
    cache = open_cache(built.store, "all", configs=[MAZE.partition("/")[0]])

    def make(**options):
        sample = BagelDataset(cache, tokenizer, VAE, VIT, **options)[2]
        kinds = [(e["type"], e["loss"], e["enable_cfg"]) for e in sample["sequence_plan"]]
        return sample, kinds, cache.images(cache[2])

    return make


def test_a_bagel_sample_follows_the_trajectory(bagel, tokenizer):
    sample, kinds, (shown, *drawn) = bagel()
    assert kinds == [ASKED, SEEN, SAID, *DRAWN, *DRAWN, SAID, *DRAWN, SAID]
    texts = ["What is in figure 9? ", "Go <|im_end|>.", "Then.", "\nFinal Answer: Shape 9."]
    assert list(map(tokenizer.decode, sample["text_ids_list"])) == texts
    assert tokenizer.eos_token_id not in sample["text_ids_list"][1]
    pixels = [VIT(shown), *(transform(image) for image in drawn for transform in (VAE, VAE, VIT))]
    torch.testing.assert_close(sample["image_tensor_list"], pixels)
    assert sample["num_tokens"] == sum(map(len, sample["text_ids_list"])) + 6 * 8 + 4 * 6
    assert {
        (len(entry), entry["special_token_loss"], entry["special_token_label"])
        for entry in sample["sequence_plan"]
    } == {(5, 0, None)}


def test_bagel_options_add_observation_latents_and_join_clips(bagel):
    sample, kinds, _ = bagel(observation_vae=True, clips=True, frame_delta=4)
    assert kinds == [ASKED, CLEAN, SEEN, SAID, NOISED, NOISED, SAID, *DRAWN, SAID]
    assert len(sample["image_tensor_list"]) == 7
    assert [dict(list(entry.items())[5:]) for entry in sample["sequence_plan"][4:8]] == [
        {"split_start": True, "split_end": False, "frame_delta": 4},
        {"split_start": False, "split_end": True},
        {},
        {},
    ]


def test_wrong_arguments_are_named(built, tokenizer):
    cache = open_cache(built.store, "all")
    with pytest.raises(SettingsError, match="vit_transform needs a `stride`"):
        BagelDataset(cache, tokenizer, VAE, pil_to_tensor)
    with pytest.raises(SettingsError, match="role must be"):
        ImageDataset(cache, "generated")


@pytest.mark.parametrize("role", [None, "observation", "generated_state"])
def test_the_image_dataset_lists_each_picture_with_its_config(built, role):
    cache = open_cache(built.store, "all")
    dataset = ImageDataset(cache, role)
    assert [(image, dataset.classes[label]) for image, label in dataset] == [
        (image, item["config"])
        for item in cache
        for image, own_role in zip(cache.images(item), item["image_roles"], strict=True)
        if role in (None, own_role)
    ]


@pytest.mark.filterwarnings("error:.*Skipping sample")
def test_timm_takes_the_image_dataset_as_it_is(built):
    dataset = ImageDataset(open_cache(built.store, "all"))
    wrapped = NaFlexMapDatasetWrapper(
        dataset,
        patch_size_choices=[8, 16],
        seq_lens=(16, 36),
        max_tokens_per_batch=72,
        batch_divisor=1,
        transform_factory=partial(create_transform, is_training=True, naflex=True),
    )
    batches = list(DataLoader(wrapped, batch_size=None, num_workers=1))
    assert sum(len(labels) for _, labels in batches) == len(dataset)
    shapes = {tuple(inputs["patches"].shape[1:3]) for inputs, _ in batches}
    assert shapes == {(16, 8), (16, 16), (36, 8), (36, 16)}
