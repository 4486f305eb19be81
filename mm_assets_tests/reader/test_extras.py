import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from mm_assets import TensorWithExtras
from mm_assets.errors import SettingsError, StoreError


def make(rows=2, names=("ids", "scores")):
    extras = {"ids": torch.arange(rows, dtype=torch.int32) + 1001, "scores": torch.ones(rows) / 4}
    return TensorWithExtras(torch.ones(rows, 3), {name: extras[name] for name in names})


def test_extras_are_reached_by_name():
    codes = make()
    assert codes.ids is codes.get("ids") is codes.extras["ids"]
    assert codes.get("absent") is None
    assert type(codes.tensor) is torch.Tensor
    assert codes.tensor.data_ptr() == codes.data_ptr()
    assert "['ids', 'scores']" in repr(codes)
    with pytest.raises(AttributeError, match=r"absent.*ids"):
        _ = codes.absent


def test_a_tensor_set_as_an_attribute_is_an_extra():
    codes = make()
    codes.ids, codes.fresh = torch.tensor([5, 6]), torch.tensor([7])
    del codes.scores
    for result in (codes, codes.clone(), codes.to(torch.float16)):
        assert {k: v.tolist() for k, v in result.extras.items()} == {"ids": [5, 6], "fresh": [7]}
        assert result.fresh is result.get("fresh")
    codes.grad = torch.zeros(2, 3)
    assert (codes.grad.shape, codes.get("grad")) == ((2, 3), None)
    with pytest.raises(SettingsError, match="must be a tensor"):
        codes.ids = None
    with pytest.raises(SettingsError, match="already an attribute"):
        codes.values = torch.ones(2)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + 1,
        lambda x: 2 * x,
        lambda x: x @ x.T,
        lambda x: x[0],
        lambda x: x.sum(),
        lambda x: x.split(1)[0],
        lambda x: torch.cat([x, x], dim=1),
        lambda x: torch.zeros(1).to(x),
        lambda x: torch.nn.Linear(3, 1)(x),
    ],
)
def test_other_operations_give_plain_tensors(operation):
    assert type(operation(make())) is torch.Tensor


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x.cpu(),
        lambda x: x.clone(),
        lambda x: x.detach(),
        lambda x: x.contiguous(),
        lambda x: x.map(torch.clone),
        lambda x: pickle.loads(pickle.dumps(x)),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_moves_and_copies_keep_the_extras(operation):
    result = operation(make())
    assert torch.equal(result, torch.ones(2, 3))
    torch.testing.assert_close(result.extras, make().extras)


@pytest.mark.parametrize("operation", [torch.clone, copy.deepcopy, lambda x: x.to(x, copy=True)])
def test_a_copy_shares_no_extra(operation):
    codes = make()
    operation(codes).map(torch.Tensor.zero_)
    torch.testing.assert_close(codes.extras, make().extras)


@pytest.mark.parametrize(
    ("cast", "main", "scores"),
    [
        (lambda x: x.to(torch.bfloat16), torch.bfloat16, torch.bfloat16),
        (lambda x: x.to("meta", dtype=torch.float16), torch.float16, torch.float16),
        (lambda x: x.to(torch.zeros(1).double()), torch.float64, torch.float64),
        (lambda x: x.half(), torch.float16, torch.float16),
        (lambda x: x.to(torch.uint8).to("meta"), torch.uint8, torch.float32),
        (lambda x: x.long(), torch.int64, torch.float32),
    ],
)
def test_a_cast_changes_only_floating_extras_and_only_to_a_floating_type(cast, main, scores):
    result = cast(make())
    assert (result.dtype, result.scores.dtype, result.ids.dtype) == (main, scores, torch.int32)
    assert result.ids.device == result.scores.device == result.device


def test_gradients_flow_through_and_stop_at_detach():
    leaf = torch.ones(2, requires_grad=True)
    codes = TensorWithExtras(leaf * 2, {"thrice": leaf * 3})
    (codes.clone() + codes.double().thrice).sum().backward()
    assert leaf.grad.tolist() == [5, 5]
    assert not codes.detach().thrice.requires_grad


@pytest.mark.parametrize("cat", [torch.cat, TensorWithExtras.cat])
def test_cat_joins_the_extras_that_all_have(cat):
    joined = cat([make(2), make(1, ["ids"])])
    assert joined.shape == (3, 3)
    assert {name: x.tolist() for name, x in joined.extras.items()} == {"ids": [1001, 1002, 1001]}
    assert cat([make(), torch.ones(1, 3)]).extras == {}


@pytest.mark.parametrize("stack", [torch.stack, TensorWithExtras.stack])
def test_stack_fills_a_missing_extra_with_zeros(stack):
    stacked = stack([torch.ones(2, 3), make(), make(2, ["ids"])])
    assert stacked.scores.tolist() == [[0, 0], [0.25, 0.25], [0, 0]]
    assert stacked.ids.dtype == torch.int32
    with pytest.raises(SettingsError, match="'ids' differs in shape"):
        stack([make(), TensorWithExtras(make(), {"ids": torch.ones(5)})])


def test_extras_cross_from_a_worker_through_the_default_collator():
    (batch,) = DataLoader([make(), make()], batch_size=2, num_workers=1)
    assert batch.ids.tolist() == [[1001, 1002]] * 2


@pytest.mark.parametrize("values", [[[0, 1, 1], [1, 0, 1]], [[0, 1, 2], [1, 0, 255]], [[], []]])
def test_bytes_leave_a_worker_unchanged_whether_or_not_they_are_bits(values):
    sent = TensorWithExtras(torch.tensor(values, dtype=torch.uint8).T, {"ids": torch.arange(2)})
    (arrived,) = DataLoader([sent], batch_size=None, collate_fn=copy.copy, num_workers=1)
    assert arrived.dtype == torch.uint8
    assert (arrived.tolist(), arrived.ids.tolist()) == (sent.tolist(), [0, 1])


def test_files_hold_extras_under_their_prefix(tmp_path):
    path = tmp_path / "codes.safetensors"
    codes = make()
    codes.extras["column"] = codes[:, 0]
    codes.save(path)
    assert set(load_file(path)) == {"tensor", "dto.ids", "dto.scores", "dto.column"}
    torch.testing.assert_close(TensorWithExtras.load(path).extras, codes.extras)


def test_a_file_without_extras_loads_as_a_plain_tensor(tmp_path):
    make(names=()).save(tmp_path / "plain")
    assert type(TensorWithExtras.load(tmp_path / "plain")) is torch.Tensor


def test_other_files_are_refused_by_name(tmp_path):
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, tmp_path / "two")
    (tmp_path / "text").write_text("not tensors")
    for name in ("two", "text", "absent"):
        with pytest.raises(StoreError, match=name):
            TensorWithExtras.load(tmp_path / name)
