"""What `with_cache` checks, saves, resumes and refuses."""

import json
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoProcessor, Trainer, TrainerCallback
from trl import DPOTrainer, KTOTrainer, SFTTrainer

from mm_assets import TokenBudgetSampler, open_cache, with_cache
from mm_assets.errors import ModelError, SettingsError
from mm_assets.lineage.audit import audit
from mm_assets.lineage.gc import collect
from mm_assets.reader.checked import CheckedSamples
from mm_assets.training.trainer.batches import EvenEpochs
from mm_assets_tests.kit.chats import stock
from mm_assets_tests.kit.trainers import (
    EXCHANGES,
    assert_same_moves,
    from_cache,
    from_pixels,
    load,
    lora,
    pixel_moves,
    trained,
    write_rows,
)

ROOT = Path(__file__).parents[2]


def from_a_picture(model, chats):
    asked = [("user", chats.picture("0.png"), "What is this?")]
    inputs = stock(AutoProcessor.from_pretrained(chats.model), asked, add_generation_prompt=True)
    made = model.eval().generate(
        **inputs,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(made.logits)


@pytest.mark.parametrize(("model_type", "cut"), [("qwen2_5_vl", "projector"), ("smolvlm", "tower")])
def test_the_tower_is_out_of_the_model_while_it_trains_and_in_all_that_is_saved(
    rows, model_type, cut
):
    chats, seen = rows(model_type, **{"cut": cut} if cut == "tower" else {}), {}

    class Look(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            seen["logits"] = from_a_picture(model, chats)
            blocks = ("visual.blocks", "vision_model.encoder")
            sizes = [w.numel() for n, w in model.named_parameters() if any(b in n for b in blocks)]
            seen["sizes"] = set(sizes)

    trainer = from_cache(
        Trainer, chats, {"callbacks": [Look()]}, save_strategy="steps", save_steps=3
    )
    trainer.train()

    saved, report = load(chats.folder / "run/checkpoint-3", output_loading_info=True)
    assert seen["sizes"] == {0}
    assert not any(report.values())
    assert all(weight.numel() for weight in trainer.model.parameters())
    for model in (saved, trainer.model):
        torch.testing.assert_close(from_a_picture(model, chats), seen["logits"])
    assert not torch.allclose(from_a_picture(load(chats.model), chats), seen["logits"], atol=1e-3)


@pytest.mark.parametrize("excluded", [None, ".*k_proj", ["k_proj"]])
def test_an_adapter_has_nothing_in_the_tower_and_loads_whole(rows, excluded):
    chats = rows("idefics3")
    trainer = from_cache(SFTTrainer, chats, {"peft_config": lora(exclude_modules=excluded)})
    trainer.train()
    trainer.save_model()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = PeftModel.from_pretrained(load(chats.model), chats.folder / "run")
    adapted = [name for name, _ in loaded.named_parameters() if "lora_" in name]
    assert {name.split(".")[3] for name in adapted} == {"text_model"}
    assert any("k_proj" in name for name in adapted) == (excluded is None)
    torch.testing.assert_close(from_a_picture(loaded, chats), from_a_picture(trainer.model, chats))


def test_a_model_that_does_not_fit_stops_with_the_difference(rows, tiny):
    chats = rows("qwen2_5_vl")

    def refused(match, **own):
        with pytest.raises(ModelError, match=match):
            from_cache(Trainer, chats, own)

    other = tiny("qwen2_5_vl", seed=1)
    refused("tower's weights are not", model=load(other))
    refused("tower's weights are not", model=get_peft_model(load(other), lora()))
    refused("tower's weights are not", model=load(other, dtype=torch.float16))
    refused("type is 'gemma3'", model=load(tiny("gemma3")))
    refused(
        "may change the vision tower",
        model=get_peft_model(load(chats.model), lora(init_lora_weights=False)),
    )
    keeping = LoraConfig(target_modules=["q_proj"], modules_to_save=["merger"])
    refused('build the cache with cut = "tower"', model=get_peft_model(load(chats.model), keeping))
    processor = AutoProcessor.from_pretrained(chats.model)
    processor.tokenizer.add_tokens(["<new>"])
    refused("tokenizer: vocab", processing_class=processor)
    from_cache(Trainer, chats, {"model": load(chats.model, dtype=torch.float16)})


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_cache_with_held_out_rows_needs_its_split_named(rows, kind):
    chats = rows("qwen2_5_vl")
    unnamed = open_cache(chats.store)
    for own in ({"train_dataset": unnamed}, {"eval_dataset": {"some": unnamed}}):
        with pytest.raises(SettingsError, match='split="all"'):
            from_cache(kind, chats, own)
    with pytest.raises(SettingsError, match='split="all"'):
        from_cache(kind, chats).evaluate(unnamed)


def test_what_cannot_work_is_refused_by_name(rows):
    chats = rows("qwen2_5_vl")
    cache = open_cache(chats.store, "all")
    way_in = r"result = build\(dataset.*\n +trainer = with_cache\(SFTTrainer\).*open_cache\(result"
    for kind, own, options, match in [
        (Trainer, {"data_collator": list}, {}, "Leave data_collator out"),
        (Trainer, {"train_dataset": [cache[0]]}, {}, "from open_cache"),
        (SFTTrainer, {"train_dataset": Dataset.from_list([{"text": "Hi"}])}, {}, way_in),
        (SFTTrainer, {"formatting_func": str}, {}, f"(?s)Leave formatting_func out.*{way_in}"),
        (Trainer, {"eval_dataset": cache.select([])}, {}, "none of release"),
        (
            Trainer,
            {"eval_dataset": open_cache(rows("gemma3", name="other").store, "all")},
            {},
            "another tok",
        ),
        (Trainer, {"distill": 0.5}, {}, "teacher_model"),
        (DPOTrainer, {}, {}, "8 of 8 samples have no rejected reply"),
    ]:
        with pytest.raises(SettingsError, match=match):
            from_cache(kind, chats, own, **options)
    with pytest.raises(SettingsError, match="built with reference_model"):
        from_cache(
            DPOTrainer, rows("qwen2_5_vl", True, name="pairs"), precompute_ref_log_probs=True
        )
    with pytest.raises(SettingsError, match="not KTOTrainer"):
        with_cache(KTOTrainer)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("model_type", "cause"), [("gemma3", "the one before"), ("qwen3_5", "causal_conv1d")]
)
def test_packing_is_refused_where_samples_would_meet(rows, model_type, cause, bf16):
    trainer = from_cache(SFTTrainer, rows(model_type), packing=True, bf16=bf16)
    with pytest.raises(ModelError, match=f"cannot be trained packed: .*{cause}"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_packing_is_refused_where_attention_crosses_samples(rows):
    chats = rows("idefics3")
    model = load(chats.model)
    # As a model would that does not find the samples' edges in its positions.
    model.get_decoder().register_forward_pre_hook(
        lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(ModelError, match="one sample reaches the next"):
        from_cache(Trainer, chats, {"model": model, "packed": True}).train()


def test_the_best_checkpoint_is_loaded_at_the_end(rows):
    chats = rows("qwen2_5_vl")
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    trainer = from_cache(
        Trainer, chats, {"eval_dataset": open_cache(chats.store, "all")}, **options
    )
    trainer.train()
    first = load(chats.folder / "run/checkpoint-1").state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), first)


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_mixed_precision_packed_with_workers_and_a_validation_set(rows, kind):
    chats, options = rows("qwen2_5_vl", cut="tower"), {"bf16": True, "max_steps": 1}
    own = {
        "packed": True,
        "tokens_per_batch": 10**5,
        "eval_dataset": {"all": open_cache(chats.store, "all")},
    }
    ours = from_cache(kind, chats, own, dataloader_num_workers=1, **options)
    theirs = from_pixels(kind, chats, cut="tower", per_device_train_batch_size=8, **options)
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=0.01)
    assert ours.evaluate()["eval_all_loss"] == pytest.approx(
        theirs.evaluate()["eval_loss"], rel=0.02
    )


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_logits_are_made_only_where_there_is_a_label(rows, kind):
    chats = rows("qwen2_5_vl")
    trainer = from_cache(kind, chats, max_steps=1, per_device_train_batch_size=8)
    vocabulary = trainer.model.get_output_embeddings().out_features
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.train()
    products = [event.input_shapes for event in profile.events() if event.name == "aten::mm"]
    heights = {left[0] for left, right, *_ in products if right[1] == vocabulary}
    assert heights == {sum(int((item["labels"] != -100).sum()) for item in trainer.train_dataset)}


def test_a_subclass_keeps_its_own_loss_even_packed(rows):
    class Halving(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return cross_entropy(model(**inputs).logits[:, :-1].mT, labels[:, 1:]) / 2

    chats = rows("qwen2_5_vl")
    own = {"packed": True, "tokens_per_batch": 10**5}
    found = trained(from_cache(Trainer, chats, own, wrapping=Halving))
    expected = from_pixels(Trainer, chats, per_device_train_batch_size=8, learning_rate=0.025)
    assert_same_moves(found, trained(expected))


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@pytest.mark.parametrize("outside", [False, True])
def test_a_subclass_that_calls_the_usual_loss_weighs_tokens_alike(rows, kind, outside):
    class Logging(with_cache(kind) if outside else kind):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

    chats = rows("qwen2_5_vl")
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    found = trained(from_cache(kind, chats, wrapping=Logging, **options))
    assert_same_moves(found, pixel_moves(Trainer, chats))


def test_a_loss_of_ones_own_is_scaled_as_by_the_stock_trainer(rows):
    def plain(base):
        class Plain(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model(**inputs).loss

        return Plain

    chats = rows("qwen2_5_vl")
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    theirs = from_pixels(Trainer, chats, **options)
    theirs.__class__ = plain(Trainer)
    ours = from_cache(Trainer, chats, wrapping=plain(with_cache(Trainer)), **options)
    assert_same_moves(trained(ours), trained(theirs))


def test_resuming_keeps_mixed_types_and_refuses_other_batches_towers_and_selections(rows, tiny):
    chats, saving = rows("qwen2_5_vl"), {"save_strategy": "steps", "save_steps": 2}

    def mixed(**options):
        model = load(chats.model)
        model.model.visual.bfloat16()
        return from_cache(Trainer, chats, {"model": model}, **options)

    assert_same_moves(
        trained(mixed(**saving)),
        trained(mixed(), resume_from_checkpoint=str(chats.folder / "run/checkpoint-2")),
    )
    with pytest.raises(SettingsError, match="batch_size was 2 and is 3"):
        mixed(per_device_train_batch_size=3).train(True)
    with pytest.raises(ModelError, match="tower's weights are not"):
        from_cache(Trainer, chats, ignore_data_skip=True).train(str(tiny("qwen2_5_vl", seed=1)))
    write_rows(chats.folder, chats.model, exchanges=EXCHANGES[3:]).build(precision="float32")
    with pytest.raises(SettingsError, match="select again"):
        from_cache(
            Trainer, chats, {"eval_dataset": open_cache(chats.store, "all").select([0])}
        ).train(True)


def test_distillation_adds_the_divergence_from_a_live_teacher(rows, tiny):
    chats, teacher = rows("qwen2_5_vl"), tiny("qwen2_5_vl", seed=1)
    tokens = len(AutoProcessor.from_pretrained(teacher).tokenizer)
    chats.build(precision="float32", teacher_model=teacher, teacher_top_k=tokens)
    options = {"max_steps": 1, "per_device_train_batch_size": 8}
    plain = from_pixels(Trainer, chats, **options)
    batch = next(iter(plain.get_train_dataloader()))
    with torch.no_grad():
        taught = batch["labels"][:, 1:] != -100
        ours, theirs = (
            load(m)(**batch).logits[:, :-1][taught].softmax(-1) for m in (chats.model, teacher)
        )
    ours, theirs = (
        torch.cat([p[:, :tokens], p[:, tokens:].sum(1, True) + 1e-30], 1) for p in (ours, theirs)
    )
    expected = plain.train().training_loss + 0.5 * (theirs * (theirs / ours).log()).sum(1).mean()

    for kind in (Trainer, SFTTrainer):
        loss = from_cache(kind, chats, {"distill": 0.5}, **options).train().training_loss
        assert loss == pytest.approx(float(expected), rel=1e-3), kind
    with pytest.raises(SettingsError, match="adds to the usual loss"):
        from_cache(SFTTrainer, chats, {"distill": 0.5}, loss_type="dft")


def test_a_stored_reference_is_audited_and_must_be_the_models_own(rows, tiny, tmp_path):
    model = tiny("qwen2_5_vl")
    same_prompt = [([], "Count.", "1, 2, 3.", other) for other in ("No.", "Not today, thank you.")]
    chats = write_rows(tmp_path, model, True, [*EXCHANGES[:2], *same_prompt])
    chats.build(precision="float32")
    result = chats.build(precision="float32", reference_model=tiny("qwen2_5_vl", seed=1))

    assert (result["images_encoded"], result["reference_samples_scored"]) == (0, 4)
    assert audit(str(chats.store), deep=True).passed
    for item in open_cache(chats.store, "all"):
        taught = sum((item[side] != -100).sum() for side in ("labels", "rejected_labels"))
        assert item["extras"]["reference_logprobs"].shape == (taught,)
    with pytest.raises(ModelError, match="nats a token from this model's"):
        from_cache(DPOTrainer, chats).train()


@pytest.mark.parametrize("own", [{}, {"tokens_per_batch": 150}], ids=["usual", "budget"])
@pytest.mark.slow
def test_a_killed_run_resumes_on_its_release_and_ends_as_an_unbroken_one(rows, tmp_path, own):
    chats = rows("qwen2_5_vl")
    options = {
        "max_steps": 9,
        "train_sampling_strategy": "random",
        "optim": "adamw_torch",
        "learning_rate": 0.003,
    }
    expected = trained(from_cache(SFTTrainer, rows("qwen2_5_vl", name="unbroken"), own, **options))
    options |= {"save_strategy": "steps", "save_steps": 5}
    jobs = {"rows": {"kind": "SFTTrainer", "args": options, "own": own, "killed_at": 7}}
    command = [
        sys.executable,
        "-m",
        "mm_assets_tests.kit.trainers",
        tmp_path,
        chats.model,
        json.dumps(jobs),
    ]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    record = json.loads((chats.folder / "run/checkpoint-5/mm-assets.json").read_text())
    assert record["release"] == open_cache(chats.store, "all").release
    assert record["contracts"].keys() == {"tokenizer", "encoder"}

    write_rows(chats.folder, chats.model, exchanges=EXCHANGES[3:]).build(precision="float32")
    assert collect(str(chats.store), 0, apply=True).removed_releases == []
    with pytest.raises(SettingsError, match="tokens_per_batch was"):
        from_cache(SFTTrainer, chats, {"tokens_per_batch": 999}, **options).train(True)
    resumed = from_cache(SFTTrainer, chats, own, **options)

    assert_same_moves(trained(resumed, resume_from_checkpoint=True), expected)
    assert resumed.train_dataset.release == record["release"]


@pytest.mark.parametrize("own", [{}, {"tokens_per_batch": 150}], ids=["usual", "budget"])
def test_an_epoch_follows_the_releases_weights(rows, own):
    chats, seen = rows("qwen2_5_vl"), []
    chats.build(
        precision="float32",
        datasets={"default": {"weight": 2.5}},
        test_fraction=0,
        validation_fraction=0,
    )
    trainer = from_cache(
        Trainer, chats, own, train_sampling_strategy="random", max_steps=-1, num_train_epochs=2
    )
    trainer.model.register_forward_pre_hook(
        lambda _, __, named: seen.extend(
            tuple(row[mask > 0].tolist())
            for row, mask in zip(named["input_ids"], named["attention_mask"], strict=True)
            if torch.is_grad_enabled()
        ),
        with_kwargs=True,
    )
    trainer.train()
    counts = Counter(seen)
    assert len(counts) == 8
    assert set(counts.values()) <= ({4, 5, 6} if own else {5})


@pytest.mark.parametrize("own", [{}, {"tokens_per_batch": 150}], ids=["usual", "budget"])
def test_each_batch_tells_the_cache_of_the_next(rows, own, monkeypatch):
    told = []
    trainer = from_cache(Trainer, rows("qwen2_5_vl"), own, per_device_train_batch_size=1)
    monkeypatch.setattr(CheckedSamples, "expect", lambda _, wanted: told.append(list(wanted)))
    sizes = [len(batch["input_ids"]) for batch in trainer.get_train_dataloader()]
    batches = [wanted[:size] for wanted, size in zip(told, sizes, strict=True)]
    assert sorted(row for batch in batches for row in batch) == list(range(len(EXCHANGES)))
    assert [wanted[size:] for wanted, size in zip(told, sizes, strict=True)] == [*batches[1:], []]
    assert len(batches) > 1


def test_a_store_that_takes_no_pin_still_trains(rows, caplog):
    chats = rows("qwen2_5_vl")
    (chats.store / "pins").touch()
    assert (
        from_cache(Trainer, chats, train_sampling_strategy="group_by_length").train().global_step
        == 3
    )
    assert "could not be pinned" in caplog.text


def test_a_trainers_epochs_are_of_one_length_and_skip_no_sample():
    lengths = torch.randint(20, 900, (60,), generator=torch.Generator().manual_seed(0)).numpy()
    sampler = TokenBudgetSampler(lengths, 2048, packed=True)
    epochs, stream = EvenEpochs(TokenBudgetSampler(lengths, 2048, packed=True)), []
    sizes, expected = Counter(), []
    for epoch in range(13):
        sampler.set_epoch(epoch)
        expected += list(sampler)
        sizes[len(sampler)] += 1
    for epoch in range(10):
        epochs.set_epoch(epoch)
        stream += list(epochs)
    assert len(sizes) > 1
    assert stream == expected[: 10 * len(epochs)]
