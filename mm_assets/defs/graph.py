"""Which asset is made from which, in an order that puts each after all that it needs."""

from mm_assets.pipeline.steps import split_manifest
from mm_assets.pipeline.steps.order import STAGES

DEPS: dict[str, tuple[str, ...]] = {
    "tokenizer_contract": (),
    "encoder_contract": (),
    "exclusions": (),
    "source_shards": (),
    "graph_overlay": ("source_shards",),
    "validated_rows": ("graph_overlay",),
    "eval_overlap": ("validated_rows",),
    "tokenized_rows": ("validated_rows", "tokenizer_contract"),
    "encoded_cache": ("tokenized_rows", "encoder_contract"),
    "teacher_topk": ("tokenized_rows",),
    "reference_logprobs": ("tokenized_rows",),
    # The manifest takes only finished shards, so it must not start before every model has ended.
    "split_manifest": (
        "encoded_cache",
        "teacher_topk",
        "reference_logprobs",
        "eval_overlap",
        "exclusions",
    ),
    "cache_release": ("split_manifest",),
    "dataset_card": ("cache_release",),
}
CONTRACTS = {"tokenizer_contract": "tokenizer", "encoder_contract": "encoder"}


def ancestors(asset: str) -> set[str]:
    return {name for dep in DEPS[asset] for name in (dep, *ancestors(dep))}


def code_version(asset: str) -> str:
    if asset in (*CONTRACTS, "exclusions", "dataset_card"):
        return "1"
    return str(STAGES[asset].version if asset in STAGES else split_manifest.VERSION)
