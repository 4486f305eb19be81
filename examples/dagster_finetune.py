"""A fine-tuned model as a Dagster asset, which is trained again when the cache's release moves.

    dagster dev -f examples/dagster_finetune.py

Run it beside a `smol.toml` that names a source and a model. It needs the `train` extra. Switch on
`default_automation_condition_sensor`, and `smol_rebuild_on_change` to follow the data too.
"""

from typing import Any

import dagster as dg

from mm_assets import open_cache, with_cache
from mm_assets.definitions import cache_definitions


class Training(dg.Config):
    model: str = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    epochs: float = 1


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
    gpu = torch.cuda.is_available()
    trainer = with_cache(SFTTrainer)(
        model=config.model,
        args=SFTConfig(folder, num_train_epochs=config.epochs, bf16=gpu, report_to="none"),
        train_dataset=open_cache(cache_release, split="train"),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    loss = trainer.train().training_loss
    trainer.save_model()
    return dg.MaterializeResult(metadata={**cache_release, "adapter": folder, "loss": loss})


defs = dg.Definitions.merge(
    cache_definitions(settings="smol.toml", prefix="smol"),
    dg.Definitions(assets=[tuned_model], executor=dg.in_process_executor),
)
