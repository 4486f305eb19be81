import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from mm_assets import collate, collate_packed
from mm_assets_tests.kit.items import IMAGE_PAD, PAD, VOCABULARY, make_item

sides = st.integers(1, 6).map(lambda cells: 2 * cells)
grids = st.tuples(sides, sides)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCABULARY}
    text["initializer_range"] = 0.3
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    config = Qwen3VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE_PAD)
    return Qwen3VLForConditionalGeneration(config).eval()


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.lists(grids, max_size=2), st.lists(grids, min_size=1, max_size=3)),
        min_size=1,
        max_size=3,
    )
)
def test_position_ids_are_those_of_transformers_for_each_sample_alone(model, layouts):
    items = [make_item(seed, *layout)[0] for seed, layout in enumerate(layouts)]
    batch, _ = collate_packed(items)
    bounds = batch["cu_seq_lens_q"].tolist()
    for item, start, stop in zip(items, bounds[:-1], bounds[1:], strict=True):
        expected, _ = model.model.get_rope_index(
            item["input_ids"][None], item["image_pad_mask"][None].int(), item["image_grid_thw"]
        )
        assert torch.equal(batch["position_ids"][1:, :, start:stop], expected)
        assert batch["position_ids"][0, 0, start:stop].tolist() == list(range(stop - start))


@pytest.fixture
def items():
    return [make_item(0)[0], make_item(1, (), ((8, 4),))[0], make_item(2)[0]]


def test_a_packed_batch_is_the_padded_one_without_its_padding(items):
    padded, expected = collate(items, PAD, rows="generated")
    packed, codes = collate_packed(items, rows="generated")
    real = padded["attention_mask"].bool()
    for name in ("input_ids", "labels", "generated_sequence_mask"):
        assert torch.equal(packed[name], padded[name][real][None])
    assert torch.equal(codes, expected)
    assert packed["max_length_q"] == real.shape[1]
    assert packed["cu_seq_lens_k"].dtype == torch.int32


def test_no_sample_learns_to_predict_the_start_of_the_next(items):
    items[1]["labels"][0] = 5
    batch, _ = collate_packed(items)
    assert batch["labels"][0, len(items[0]["labels"])] == -100
    assert items[1]["labels"][0] == 5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_packed_loss_equals_the_padded_loss(model, items, attention):
    model.set_attn_implementation(attention)
    padded, codes = collate(items, PAD)
    packed, _ = collate_packed(items)
    pixels = torch.randn(4 * len(codes), 3 * 2 * 2 * 2, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def loss(batch, *names):
        inputs = {name: batch[name] for name in ("input_ids", "labels", "image_grid_thw", *names)}
        kinds = (batch["input_ids"] == IMAGE_PAD).int()
        output = model(**inputs, pixel_values=pixels, mm_token_type_ids=kinds, use_cache=False)
        return output.loss.item()

    expected = loss(padded, "attention_mask")
    bounds = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    assert loss(packed, "position_ids", *bounds) == pytest.approx(expected, abs=1e-5)
    assert loss(packed) != pytest.approx(expected, abs=1e-3)


def test_a_model_with_flat_positions_gets_the_place_in_each_sample(items):
    flat = [item | {"preprocessing": {"flat_positions": True}} for item in items]
    places = [place for item in items for place in range(len(item["input_ids"]))]
    assert collate_packed(flat)[0]["position_ids"].tolist() == [places]
