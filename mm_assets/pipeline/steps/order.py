"""The stages that each partition goes through, in order."""

from mm_assets.pipeline.steps import (
    encoded_cache,
    eval_overlap,
    graph_overlay,
    reference_logprobs,
    source_shards,
    teacher_topk,
    tokenized_rows,
    validated_rows,
)
from mm_assets.pipeline.steps.stage import ModelStage, Stage
from mm_assets.settings import Settings

STAGES: dict[str, Stage] = {
    module.STAGE.name: module.STAGE
    for module in (
        source_shards,
        graph_overlay,
        validated_rows,
        eval_overlap,
        tokenized_rows,
        encoded_cache,
        teacher_topk,
        reference_logprobs,
    )
}


MODEL_STAGES = [stage for stage in STAGES.values() if isinstance(stage, ModelStage)]


def wanted_stages(settings: Settings, until: str | None = None) -> list[Stage]:
    stages = [s for s in STAGES.values() if s.switch is None or getattr(settings, s.switch)]
    names = list(STAGES)
    return [s for s in stages if until is None or names.index(s.name) <= names.index(until)]
