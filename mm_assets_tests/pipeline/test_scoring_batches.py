"""Samples are scored together, and get what a stock forward gives each alone."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mm_assets.encoders.teacher import scoring
from mm_assets.errors import ModelError, WorkerError
from mm_assets_tests.kit.chats import Chats
from mm_assets_tests.kit.trial import WITH_SIZES_TWICE, Trial

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def watch_batches(monkeypatch, fits=lambda size: True):
    """The size of each batch that is scored."""
    sizes, score = [], scoring.Scorer.score

    def watched(self, batch):
        if not fits(len(batch)):
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return score(self, batch)

    monkeypatch.setattr(scoring.Scorer, "score", watched)
    return sizes


@torch.no_grad()
def require_stock_scores(folder, model, device="cpu"):
    trial = Trial(folder, model, teacher_model=model, teacher_top_k=3, device=device)
    for item, inputs in zip(trial.items, trial.stock, strict=True):
        logits = trial.model(**inputs).logits[0, :-1][item["labels"][1:] != -100]
        logprobs, stored = logits.log_softmax(1), item["extras"]
        wanted = logprobs.gather(1, stored["teacher_ids"].long())
        assert torch.allclose(stored["teacher_logprobs"].float(), wanted, atol=4e-3)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.cuda, needs_cuda])]
)
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_rows_with_any_number_of_pictures_share_a_batch(
    tiny, tmp_path, monkeypatch, model_type, device
):
    """One has linear attention and a position for each axis, and the other attends both ways."""
    monkeypatch.setattr(scoring, "_CPU_TOKENS", 8192)
    sizes = watch_batches(monkeypatch)
    require_stock_scores(tmp_path, tiny(model_type), device)
    assert sizes == [len(WITH_SIZES_TWICE)]


def test_a_head_whose_logits_are_scaled_afterwards(tiny, tmp_path):
    model = shutil.copytree(tiny("aya_vision"), tmp_path / "model")
    config = (model / "config.json").read_text()
    assert '"logit_scale": 1.0' in config
    (model / "config.json").write_text(config.replace('"logit_scale": 1.0', '"logit_scale": 0.5'))
    require_stock_scores(tmp_path, model)


def test_a_batch_that_does_not_fit_is_halved(tiny, tmp_path, monkeypatch):
    sizes = watch_batches(monkeypatch, lambda size: size <= 2)
    require_stock_scores(tmp_path, tiny("gemma3"))
    assert (sum(sizes), max(sizes)) == (len(WITH_SIZES_TWICE), 2)


def test_a_row_that_does_not_fit_alone_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_CPU_TOKENS", 8192)
    watch_batches(monkeypatch, lambda size: False)
    with pytest.raises(WorkerError, match=r"Scoring rows.jsonl, row 2 does not fit in the memory"):
        require_stock_scores(tmp_path, tiny("gemma3"))


def test_the_row_whose_logits_are_not_finite_is_named(tiny, tmp_path):
    model = tiny("llava")
    chats = Chats(tmp_path, model).write("rows.jsonl", WITH_SIZES_TWICE[:4])
    ids = {item["source"]["row"]: set(item["input_ids"].tolist()) for item in chats.cache()}
    teacher = shutil.copytree(model, tmp_path / "teacher")
    weights = load_file(teacher / "model.safetensors")
    table = next(one for name, one in weights.items() if "embed_tokens" in name)
    table[list(ids[3] - ids[0] - ids[1] - ids[2])] = torch.nan
    save_file(weights, teacher / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"not finite for rows.jsonl, row 3\."):
        chats.build(teacher_model=teacher)
