"""A fine-tuned model and its score as Dagster assets, made again when the cache's release moves.

    dagster dev -f examples/dagster_finetune.py

Run it beside a `smol.toml` that names a source and a model. It needs the `train` extra. Switch on
`default_automation_condition_sensor`, and `smol_rebuild_on_change` to follow the data too.
"""

from typing import Any

import dagster as dg

from mm_assets import generate, open_cache, with_cache
from mm_assets.definitions import cache_definitions


class Training(dg.Config):
    model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    epochs: float = 1
    learning_rate: float = 2e-4


class Scoring(dg.Config):
    batch_size: int = 8
    max_new_tokens: int = 128


# By data version: a run that reports the same release again trains nothing.
moved = dg.AutomationCondition.any_deps_match(dg.AutomationCondition.data_version_changed())


@dg.asset(
    ins={"cache_release": dg.AssetIn(["smol", "cache_release"])},
    automation_condition=moved.since_last_handled() & ~dg.AutomationCondition.in_progress(),
)
def tuned_model(config: Training, cache_release: Any) -> dg.MaterializeResult:
    import torch
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    folder = f"smol-tuned/{cache_release.release}"
    args = SFTConfig(
        folder,
        num_train_epochs=config.epochs,
        learning_rate=config.learning_rate,
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = with_cache(SFTTrainer)(
        model=config.model,
        args=args,
        train_dataset=open_cache(cache_release, split="train"),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    loss = trainer.train().training_loss
    trainer.save_model()
    tuned = {**cache_release, "model": config.model, "adapter": folder}
    return dg.MaterializeResult(value=tuned, metadata={**tuned, "loss": loss})


@dg.asset(automation_condition=dg.AutomationCondition.eager())
def test_score(config: Scoring, tuned_model: dict[str, str]) -> dg.MaterializeResult:
    """The share of the test split that the tuned model answers exactly as the reference does."""
    from peft import PeftModel
    from transformers import AutoModelForImageTextToText

    # The release that the model was trained on, even if a newer one has been built since.
    test = open_cache(tuned_model["store"], "test", tuned_model["release"])
    base = AutoModelForImageTextToText.from_pretrained(tuned_model["model"], device_map="auto")
    model = PeftModel.from_pretrained(base, tuned_model["adapter"])
    answers = generate(model, test, config.batch_size, max_new_tokens=config.max_new_tokens)
    path = f"{tuned_model['adapter']}/answers.jsonl"
    answers.to_json(path, orient="records", lines=True, force_ascii=False)
    if (scored := answers.dropna(subset="reference")).empty:
        raise dg.Failure("The test split has no sample with a reply. Raise test_fraction.")
    score = float((scored["generated"] == scored["reference"]).mean())
    facts = {"release": test.release, "samples": len(scored), "answers": path}
    return dg.MaterializeResult(metadata={"exact_match": score, **facts})


defs = dg.Definitions.merge(
    cache_definitions(settings="smol.toml", prefix="smol"),
    dg.Definitions(assets=[tuned_model, test_score], executor=dg.in_process_executor),
)
