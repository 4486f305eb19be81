import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mm_assets import collate, unpack_codes
from mm_assets.errors import SettingsError
from mm_assets.reader.batches import shift_out_bits
from mm_assets_tests.kit.items import make_item


@pytest.fixture
def made():
    items, bits = zip(make_item(0), make_item(1, (), ((8, 8),)), make_item(2), strict=True)
    return items, torch.cat(bits)


def test_batches_are_padded_on_the_right(made):
    items, _ = made
    batch, _ = collate(items, 63)
    fills = {"input_ids": 63, "labels": -100, "generated_sequence_mask": False}
    for row, item in enumerate(items):
        length = len(item["input_ids"])
        padding = batch["input_ids"].shape[1] - length
        assert batch["attention_mask"][row].tolist() == [1] * length + [0] * padding
        for name, fill in fills.items():
            assert batch[name][row].tolist() == item[name].tolist() + [fill] * padding
            assert batch[name].dtype == item[name].dtype


def test_images_and_their_codes_keep_their_order(made):
    items, bits = made
    batch, codes = collate(items, 0)
    assert codes.dtype == torch.uint8
    assert torch.equal(codes, bits)
    assert batch["sample_ids"] == ["sample-0", "sample-1", "sample-2"]
    assert batch["image_grid_thw"][:, 1].tolist() == [4, 2, 6, 8, 4, 2, 6]
    assert [role[0] for role in batch["image_roles"]] == list("ogggogg")
    assert batch["generated_image_token_counts"].tolist() == [2, 3, 16, 2, 3]
    assert batch["generated_flat_mask"].sum() == batch["generated_sequence_mask"].sum() == 26
    assert codes.teacher_ids[:, 0].tolist() == batch["labels"][batch["labels"] != -100].tolist()


@pytest.mark.parametrize("rows", ["generated", "observed", "none"])
def test_chosen_rows_cut_codes_and_position_extras_but_not_token_extras(made, rows):
    items, bits = made
    batch, whole = collate(items, 0)
    generated = batch["generated_flat_mask"]
    mask = {"generated": generated, "observed": ~generated, "none": generated & False}[rows]
    packed_batch, packed = collate(items, 0, unpack=False)
    cut_batch, cut = collate(items, 0, rows=rows, unpack=False)
    assert packed.shape == (len(bits), 128)
    for codes in (
        collate(items, 0, rows=rows)[1],
        unpack_codes(packed, packed_batch, mask),
        unpack_codes(packed, packed_batch, mask.nonzero()[:, 0]),
        unpack_codes(cut, cut_batch),
    ):
        assert torch.equal(codes, bits[mask])
        assert torch.equal(codes.deepstack_0, whole.deepstack_0[mask])
        assert torch.equal(codes.teacher_ids, whole.teacher_ids)


@pytest.mark.parametrize("shape", [(4, 4, 64), (3, 1, 5)])
def test_a_single_item_unpacks_even_if_its_bits_fill_no_whole_byte(shape):
    item, bits = make_item(0, shape=shape)
    codes = unpack_codes(item["visual_codes_packed"], item)
    assert torch.equal(codes, bits)
    assert set(codes.extras) == {"deepstack_0", "teacher_ids"}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_features_come_back_in_their_own_type(dtype):
    item, bits = make_item(0)
    features = torch.randn(len(bits), 6).to(getattr(torch, dtype))
    item |= {
        "visual_codes_packed": features.view(torch.uint8),
        "visual_codes_shape": tuple(features.shape),
        "visual_codes_dtype": dtype,
    }
    _, codes = collate([item, item], 0)
    assert codes.dtype == features.dtype
    assert torch.equal(codes, features.repeat(2, 1))
    assert collate([item], 0, rows="none")[1].shape == (0, 6)


def test_the_unpacking_used_on_a_gpu_agrees_with_numpy_on_every_byte():
    packed = torch.arange(256, dtype=torch.uint8).reshape(8, 32)
    assert shift_out_bits(packed).tolist() == np.unpackbits(packed.numpy(), axis=1).tolist()


def test_codes_unpack_on_the_device_where_they_lie(made):
    items, bits = made
    batch, packed = collate(items, 0, unpack=False)
    codes = unpack_codes(packed.to("meta"), batch)
    assert (codes.shape, codes.dtype) == (bits.shape, torch.uint8)
    assert codes.is_meta
    assert codes.deepstack_0.is_meta


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_pinned_codes_unpack_on_cuda(made):
    items, bits = made
    batch, packed = collate(items, 0, unpack=False)
    pinned = packed.pin_memory()
    assert pinned.teacher_ids.is_pinned()
    codes = unpack_codes(pinned.cuda(non_blocking=True), batch, batch["generated_flat_mask"])
    assert codes.teacher_ids.is_cuda
    assert torch.equal(codes.cpu(), bits[batch["generated_flat_mask"]])


def test_wrong_calls_say_what_to_do(made):
    items, _ = made
    batch, packed = collate(items, 0, unpack=False)
    for call, message in [
        (lambda: collate([], 0), "no items"),
        (lambda: collate(items, None), "pad_token_id is None"),
        (lambda: collate(items, 0, rows="target"), "rows must be"),
        (lambda: collate([items[0], make_item(7, shape=(2, 8, 64))[0]], 0), "sample-7"),
        (lambda: unpack_codes(*reversed(collate(items, 0))), "unpack=False"),
        (lambda: unpack_codes(packed, batch, batch["generated_sequence_mask"]), "flat_mask"),
    ]:
        with pytest.raises(SettingsError, match=message):
            call()


def test_a_worker_s_batch_arrives_whole_with_whatever_was_added_to_it(made):
    def collator(items):
        batch, codes = collate(items, 0)
        batch["weights"], batch["array"] = torch.ones(3).bfloat16(), np.arange(3)
        for edge in (127, 128, -129, 2**31 - 1, 2**31, -(2**31) - 1, -(2**63)):
            batch[f"edge {edge}"] = torch.tensor(edge)
        batch["none"] = torch.zeros(0, 3, dtype=torch.int32)
        return batch, codes

    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    ((batch, codes),) = DataLoader(made[0], 3, collate_fn=collator, **options)
    expected, expected_codes = collator(made[0])
    assert type(batch) is dict
    assert not batch["input_ids"].is_shared()
    for name, value in expected.items():
        assert type(batch[name]) is type(value)
        assert getattr(batch[name], "dtype", None) == getattr(value, "dtype", None)
        assert np.all(np.asarray(batch[name] == value))
    torch.testing.assert_close(codes.extras, expected_codes.extras)
