import pytest
import torch
from transformers import AutoModelForImageTextToText

from mm_assets import collate, model_inputs, open_cache
from mm_assets.errors import ModelError, StoreError
from mm_assets.store.files.local import LocalFiles
from mm_assets_tests.kit.chats import MODELS, Chats, said
from mm_assets_tests.kit.checkpoints import write_idefics3, write_qwen3_vl
from mm_assets_tests.kit.corpus import edited
from mm_assets_tests.kit.project import CHESS_0, MAZE
from mm_assets_tests.kit.stores import file_of, flip


@pytest.mark.parametrize("write", [write_idefics3, write_qwen3_vl])
def test_a_teacher_reaches_the_trainer_as_extras_aligned_with_the_labels(project, write):
    project.model = write(project.folder / "model")
    project.write(MAZE, [project.rows[CHESS_0][1]] * 2)
    project.build(teacher_model=project.model, teacher_top_k=5, precision="float32")
    cache = open_cache(project.store, "all")
    batch, codes = collate([cache[9], cache[0], cache[8]], cache.pad_token_id)

    model = AutoModelForImageTextToText.from_pretrained(project.model, dtype=torch.float32)
    with torch.no_grad():
        logits = model(**model_inputs(model, batch, codes)).logits
    live = logits[:, :-1][batch["labels"][:, 1:] != -100].log_softmax(1)
    assert (codes.teacher_ids.dtype, codes.teacher_ids.shape) == (torch.int32, (len(live), 5))
    stored = codes.teacher_logprobs.float()
    assert torch.allclose(live.gather(1, codes.teacher_ids.long()), stored, atol=0.01)


def test_teacher_changes_encode_no_image_and_score_only_what_changed(project):
    project.model = write_idefics3(project.folder / "model")
    other = write_idefics3(project.folder / "other", seed=1)

    def cost(**settings):
        result = project.build(**settings)
        return result["images_encoded"], result["teacher_samples_scored"]

    assert cost() == (24, 0)
    assert cost(teacher_model=project.model) == (0, 12)
    assert cost(teacher_model=other) == (0, 12)
    assert cost(teacher_model=other, teacher_top_k=3) == (0, 12)
    rows = project.rows[MAZE]
    project.write(MAZE, [*rows[1:], edited(rows[0], answer="Another.")])
    assert cost(teacher_model=other, teacher_top_k=3) == (0, 1)
    assert cost() == (0, 0)
    assert open_cache(project.store)[0]["extras"] == {}


def test_tokens_that_rotted_unnoticed_are_not_scored(tmp_path, monkeypatch):
    chats = Chats(tmp_path).write("a.jsonl", [said("Why?", "So.")])
    chats.build()
    path = chats.store / file_of(chats, "tokens").name
    flip(path, 2048.5 / path.stat().st_size)  # The first id.
    # A disk's own fault leaves a file's size and times as they were.
    monkeypatch.setattr(LocalFiles, "holds", lambda _, file: (chats.store / file.name).exists())
    with pytest.raises(StoreError, match="does not match its digest"):
        chats.build(teacher_model=MODELS / "teacher", teacher_top_k=4)
    assert not (chats.store / "data/teacher_topk").exists()


def test_a_teacher_with_another_vocabulary_is_refused(project):
    project.model = write_idefics3(project.folder / "model")
    with pytest.raises(ModelError, match="vocab_fingerprint"):
        project.build(teacher_model=write_qwen3_vl(project.folder / "teacher"))
