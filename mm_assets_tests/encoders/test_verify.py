import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from mm_assets.demo.standin import write_standin
from mm_assets.encoders.verify import mismatches
from mm_assets.errors import ModelError
from mm_assets_tests.kit.checkpoints import edit_json
from mm_assets_tests.kit.conversations import model_of


def checker(folder, **settings):
    model = model_of(folder, **settings)
    made = model.contract("tokenizer"), model.contract("encoder")
    return lambda **given: mismatches(*made, **given)


def load(folder, dtype):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


def test_settings_of_the_build_are_no_mismatch(uniar, copy_of):
    check = checker(
        uniar, precision="float32", answer_format="{answer}", max_pixels=9999, tower="bsq_encoder"
    )
    assert check(tokenizer=copy_of(uniar), model=str(uniar)) == []
    assert check(tokenizer=AutoTokenizer.from_pretrained(uniar)) == []


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_live_model_matches_until_its_tower_is_trained(request, name, dtype):
    folder = request.getfixturevalue(name)
    check, model = checker(folder), load(folder, dtype)
    model.lm_head.weight.data += 1
    assert check(model=model, tokenizer=AutoProcessor.from_pretrained(folder)) == []
    tower = model.model.visual if name == "qwen3_vl" else model.model.connector
    next(tower.parameters()).data += 0.1
    (found,) = check(model=model)
    assert "weights are not the ones" in found


def test_a_change_too_small_for_the_stored_type_is_still_seen(idefics3, copy_of):
    folder = copy_of(idefics3)
    load(idefics3, torch.bfloat16).save_pretrained(folder)
    assert checker(idefics3)(model=folder) == []
    check, model = checker(folder), load(folder, torch.float32)
    assert check(model=model) == []
    next(model.model.connector.parameters()).data *= 1 + 1e-5
    assert len(check(model=model)) == 1


def test_a_tower_in_float16_is_held_against_its_checkpoint(idefics3):
    check, model = checker(idefics3), load(idefics3, torch.float16)
    assert check(model=model) == []
    next(model.model.connector.parameters()).data += 0.1
    (found,) = check(model=model)
    assert "weights are not the ones" in found


def test_a_tower_that_went_through_bfloat16_is_the_same(idefics3):
    assert checker(idefics3)(model=load(idefics3, torch.bfloat16).float()) == []


def test_what_cannot_be_compared_is_not_passed(idefics3):
    check, model = checker(idefics3), load(idefics3, torch.float32).to("meta")
    model.name_or_path = ""
    assert "cannot be compared" in check(model=model)[0]
    with pytest.raises(ModelError, match="cannot be checked as a tokenizer"):
        check(tokenizer=3)
    with pytest.raises(ModelError, match="cannot be checked as a model"):
        check(model=3)


def test_another_checkpoint_is_told_apart_by_what_differs(uniar, idefics3, copy_of, tmp_path):
    check = checker(uniar)
    assert check(model=idefics3) == ["model: type is 'idefics3', and the cache has 'uniar'"]
    assert check(model=write_standin(tmp_path / "deep", vision={"depth": 5})) == [
        "model: tower.depth is 5, and the cache has 4"
    ]
    assert "weights" in check(model=write_standin(tmp_path / "other", seed=1))[0]
    folder = copy_of(uniar)
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(image_mean=0))
    assert "pixels.mean" in check(model=folder)[0]
    assert any("vocab_fingerprint" in line for line in check(tokenizer=idefics3))


def test_a_live_tokenizer_with_a_new_token_or_template_differs(idefics3):
    check, processor = checker(idefics3), AutoProcessor.from_pretrained(idefics3)
    processor.chat_template += "!"
    assert "chat template" in check(tokenizer=processor)[0]
    processor.tokenizer.add_tokens(["<new>"])
    assert any("vocab_size" in line for line in check(tokenizer=processor.tokenizer))
