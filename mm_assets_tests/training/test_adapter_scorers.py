"""A LoRA adapter as `reference_model` or `teacher_model`, held to PEFT's own model."""

import math
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoProcessor
from trl import DPOTrainer, SFTTrainer

from mm_assets import open_cache
from mm_assets.errors import ModelError
from mm_assets.lineage.audit import audit
from mm_assets_tests.kit.chats import stock
from mm_assets_tests.kit.checkpoints import edit_json, edit_tensors
from mm_assets_tests.kit.conversations import model_of
from mm_assets_tests.kit.exports import exported
from mm_assets_tests.kit.hub import REPOSITORY, hub  # noqa: F401
from mm_assets_tests.kit.stores import holders
from mm_assets_tests.kit.trainers import EXCHANGES, from_cache, load, lora

TYPE, WEIGHTS = "qwen2_5_vl", "adapter_model.safetensors"
BASE = "base_model_name_or_path"
LANGUAGE = r".*language_model.*\.(q|v|down)_proj"


def write_adapter(folder, base, config=None, trained=True, seed=0):
    torch.manual_seed(seed)
    model = get_peft_model(load(base), config or LoraConfig(r=2, target_modules=LANGUAGE))
    for name, weight in model.named_parameters():
        if trained and weight.requires_grad and ("visual" not in name or trained == "all"):
            weight.data += torch.randn_like(weight) / 5
    model.save_pretrained(folder)
    return folder


def pefts_own(chats, adapter):
    """For each sample: itself, and the log-probabilities before its taught tokens, from pixels."""
    model = PeftModel.from_pretrained(load(chats.model), adapter).eval()
    processor = AutoProcessor.from_pretrained(chats.model)
    for item in open_cache(chats.store, "all"):
        images, asked, chosen, _ = EXCHANGES[item["source"]["row"]]
        turns = [("user", *map(chats.picture, images), asked), ("assistant", chosen)]
        with torch.no_grad():
            logits = model(**stock(processor, turns)).logits[0, :-1]
        yield item, logits[item["labels"][1:] != -100].log_softmax(-1)


def test_scores_are_those_of_pefts_own_model(rows, tmp_path):
    chats = rows(TYPE, pairs=True)
    config = lora(use_dora=True, lora_dropout=0.5, modules_to_save=["lm_head"])
    adapter = write_adapter(tmp_path / "adapter", chats.model, config)
    scorers = {"reference_model": adapter, "teacher_model": adapter, "teacher_top_k": 3}
    assert chats.build(precision="float32", **scorers)["images_encoded"] == 0

    vocabulary = len(AutoProcessor.from_pretrained(chats.model).tokenizer)
    for item, expected in pefts_own(chats, adapter):
        labels, extras = item["labels"][item["labels"] != -100], item["extras"]
        chosen = extras["reference_logprobs"][: len(labels)]
        torch.testing.assert_close(chosen, expected[range(len(labels)), labels], atol=1e-4, rtol=0)
        top = expected[:, :vocabulary].topk(3)
        assert extras["teacher_ids"].tolist() == top.indices.tolist()
        torch.testing.assert_close(extras["teacher_logprobs"].half(), top.values.half())


@pytest.mark.slow
def test_dpo_follows_sft_by_the_advice_of_its_refusal(rows, tmp_path):
    chats, adapter = rows(TYPE, pairs=True, reference=True), tmp_path / "sft"
    sft = from_cache(SFTTrainer, chats, {"peft_config": lora()}, learning_rate=0.3)
    sft.train()
    sft.save_model(adapter)

    def dpo():
        model = PeftModel.from_pretrained(load(chats.model), adapter, is_trainable=True)
        return from_cache(DPOTrainer, chats, {"model": model}, max_steps=1).train()

    with pytest.raises(ModelError, match=r"Build with .* as reference_model"):
        dpo()
    chats.build(precision="float32", reference_model=adapter)
    # While the policy is the reference, every pair's loss is -log(1/2).
    assert dpo().training_loss == pytest.approx(math.log(2), abs=1e-4)
    report = audit(str(chats.store), deep=True, samples=2)
    assert (report.faults, report.model) == ((), "unchanged")
    exported(chats.store, tmp_path / "export")
    assert holders(tmp_path / "export", [str(tmp_path.parent).encode()]) == []


def test_the_contract_follows_the_adapter_and_its_base_but_not_their_places(tiny, tmp_path):
    def identity(adapter):
        return model_of(tiny(TYPE), reference_model=str(adapter)).contract("reference").identity

    def changed(name, **values):
        folder = shutil.copytree(adapter, tmp_path / name)
        edit_json(folder / "adapter_config.json", lambda config: config.update(values))
        return identity(folder)

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    own = identity(adapter := write_adapter(tmp_path / "a", tiny(TYPE), config))
    assert own == identity(tiny(TYPE)) | {"adapter": own["adapter"]}
    moved = str(shutil.copytree(tiny(TYPE), tmp_path / "base"))
    for order in (["q_proj", "v_proj"], ["v_proj", "q_proj"]):
        assert changed(order[0], base_model_name_or_path=moved, target_modules=order) == own
    assert changed("scaled", lora_alpha=1)["adapter"]["config"] != own["adapter"]["config"]
    other = changed("rebased", base_model_name_or_path=str(tiny(TYPE, seed=1)))
    assert (other["adapter"], other["weights"] == own["weights"]) == (own["adapter"], False)
    retrained = identity(write_adapter(tmp_path / "b", tiny(TYPE), config, seed=1))
    assert retrained["adapter"]["weights"] != own["adapter"]["weights"]


def test_an_adapter_on_the_hub_is_pinned_to_its_commit(hub, tiny, tmp_path):  # noqa: F811
    commit = hub.publish(adapter := write_adapter(tmp_path / "adapter", tiny(TYPE)))
    model = model_of(tiny(TYPE), reference_model=REPOSITORY)
    assert model.contract("reference", fetch=False) is None
    local = model_of(tiny(TYPE), reference_model=str(adapter))
    assert model.contract("reference").identity == local.contract("reference").identity
    assert model.pinned() == {"reference_revision": commit}
    model.load_scorer("reference", "cpu")
    assert sorted(hub.downloads) == ["adapter_config.json", WEIGHTS]


@pytest.mark.parametrize(
    ("config", "trained", "message"),
    [
        (lora(), "all", r"changes model\.visual\..*merge_and_unload"),
        (LoraConfig(target_modules=LANGUAGE, modules_to_save=["merger"]), True, r"visual\.merger"),
        (LoraConfig(target_modules=LANGUAGE, bias="all"), True, r"visual\..*bias"),
        (IA3Config(target_modules=["q_proj"], feedforward_modules=[]), True, "IA3 adapter"),
    ],
)
def test_an_adapter_that_cannot_score_is_refused_before_any_work(
    rows, tmp_path, config, trained, message
):
    chats = rows(TYPE, pairs=True)
    shutil.rmtree(chats.store)
    adapter = write_adapter(tmp_path / "adapter", chats.model, config, trained)
    with pytest.raises(ModelError, match=f"Setting reference_model: .*{message}"):
        chats.build(reference_model=adapter)
    assert not (chats.store / "data").exists()


def test_an_adapter_needs_its_base_and_all_of_its_weights(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny(TYPE))
    with pytest.raises(ModelError, match=r"is an adapter\. Give its base model"):
        model_of(adapter).contract("tokenizer")
    name = "base_model.model.model.language_model.layers.0.self_attn.q_proj.lora_B.weight"
    edit_tensors(adapter, name, lambda tensors: tensors.pop(name))
    with pytest.raises(ModelError, match=r"does not fit its base model.*missing"):
        model_of(tiny(TYPE), teacher_model=str(adapter)).load_scorer("teacher", "cpu")
    edit_json(adapter / "adapter_config.json", lambda own: own.update({BASE: "/gone"}))
    with pytest.raises(ModelError, match=r"/gone is not a folder.*base_model_name_or_path"):
        model_of(tiny(TYPE), teacher_model=str(adapter)).require_scorers()
