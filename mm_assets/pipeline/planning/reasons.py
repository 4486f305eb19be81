"""Why a plan has work to do: what differs from the current release, old and new."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mm_assets.encoders.family import PIXEL_DEFAULTS, WORKED_OUT
from mm_assets.errors import ShardError
from mm_assets.pipeline.inputs import Inputs
from mm_assets.pipeline.planning.plan import PartitionPlan, Plan
from mm_assets.pipeline.steps import cache_release
from mm_assets.pipeline.steps.order import STAGES
from mm_assets.settings import Settings
from mm_assets.settings.fields import MODEL_PLACES, SCORERS, ModelSettings
from mm_assets.store.contract import differences
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance
from mm_assets.wording import some

_FILES = {
    "shard": "the shard's SHA-256",
    "first_row": "its first row",
    "layout": "its layout",
    "picture_root": "its picture root",
    "pictures": "the digest of its picture files",
    "overlay": "the overlay file's SHA-256",
    "overlay_pictures": "the digest of the overlay's picture files",
    "overlay_path": "the overlay file",
    "overlay_columns": "the overlay's columns",
    "eval_sets": "the digest of the evaluation sets",
    "undecodable": "the digest of the notes on clips that did not decode",
    "purged": "the digest of what is purged",
}
_OF_THE_MODEL = ("stop_tokens", "video")
"""What a stage reads of the checkpoint besides its contract."""
_DIFFERENCES_SHOWN = 3


def partition_reasons(inputs: Inputs, planned: PartitionPlan, before: Provenance) -> list[str]:
    keys = before.partition_receipts[planned.partition.key]
    reasons: list[str] = []
    for name in planned.missing:
        if name in keys:
            reasons += _stage_reasons(inputs, planned, name, keys[name], before)
        else:
            reasons.append(f"{name} has been switched on")
    return list(dict.fromkeys([*reasons, *_ways_to_keep_features(inputs, before)]))


def release_reasons(inputs: Inputs, plan: Plan, before: Provenance) -> list[str]:
    """For a plan with no stale partition, whose release is still to be published."""
    names = [name for stage in STAGES.values() for name in stage.settings]
    names += [*before.spec.settings, *cache_release.LOCATIONS]
    reasons = list(_settings(before.settings, inputs.pinned_settings.pick(*names)))
    for kind in inputs.contract_kinds:
        reasons += _contract(inputs, kind, before)
    reasons = list(dict.fromkeys(reasons))
    spec = cache_release.release_spec(inputs, plan.partitions)
    for name, what in (("exclusions", "the exclusions have"), ("credits", "a dataset's card has")):
        if before.spec.inputs.get(name, spec.inputs[name]) != spec.inputs[name]:
            reasons += [f"{what} changed"] if name == "exclusions" or not reasons else []
    if spec.version != before.spec.version:
        reasons.append(_change("the code of split_manifest", before.spec.version, spec.version))
    if spec.key == before.spec.key:
        return reasons or ["one of its files is missing or damaged"]
    return reasons or ["its shards are not those of the source"]


def _stage_reasons(
    inputs: Inputs, planned: PartitionPlan, name: str, key: str, before: Provenance
) -> Iterator[str]:
    stage = STAGES[name]
    dataset = planned.partition.shard.dataset
    now = inputs.pinned_settings.of(dataset).pick(*stage.settings)
    replaced = bool(stage.contract and _replacement(inputs, stage.contract, before))
    if replaced:  # Its own defaults come with it.
        unset = (name for name in WORKED_OUT if getattr(inputs.settings, name) is None)
        now = {name: now[name] for name in now.keys() - set(unset)}
    yield from _settings(before.settings_of(dataset), now)
    if stage.contract:
        yield from _contract(inputs, stage.contract, before)
    try:
        old = inputs.store.receipt(name, key)
        new = stage.spec(inputs, planned.partition)
        files = inputs.store.files_of(old)
    except Damaged as damage:
        yield f"{damage.name} {damage.fault}"
        return
    except ShardError:
        return
    if old.spec.version != stage.version:
        yield _change(f"the code of {name}", old.spec.version, stage.version)
    if new and new.key == key:
        for file in files:
            if not inputs.store.files.holds(file):
                yield f"{file.name} is missing or damaged"
    elif new:
        for part, was, is_now in differences(old.spec.inputs, new.inputs):
            if part == "unneeded":
                yield "other samples are left out"
            elif part != stage.contract and not (replaced and part in _OF_THE_MODEL):
                yield _change(_FILES.get(part, f"the digest of its {part}"), was, is_now)


def _ways_to_keep_features(inputs: Inputs, before: Provenance) -> Iterator[str]:
    """Where the release resized pictures in another way than the model's default does."""
    family, encoder = inputs.model.family, inputs.known_contract("encoder")
    is_other = encoder and encoder.fingerprint != before.contracts["encoder"].fingerprint
    if is_other or _replacement(inputs, "encoder", before):
        return
    for name in (name for name in PIXEL_DEFAULTS if name in family.honours):
        was, unset = before.settings.get(name), getattr(inputs.settings, name) is None
        if unset and was not in (None, getattr(family.settings, name)):
            yield (
                f"{name} is unset, so pictures are resized as at inference and encoded again. "
                f"To keep the stored features instead, set {name}={str(was).lower()}"
            )


def _settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name, was, now in differences(
        {n: old.get(n, Settings.model_fields[n].default) for n in new}, new
    ):
        yield _change(f"setting {name}", was, now)


def _contract(inputs: Inputs, kind: str, before: Provenance) -> Iterator[str]:
    contract = inputs.known_contract(kind)
    if replacement := _replacement(inputs, kind, before):
        yield from replacement
    elif contract is None:
        yield f"the {kind} contract is unknown until its weights are fetched"
    elif kind in before.contracts:
        found = list(differences(before.contracts[kind].identity, contract.identity))
        if len(found) > _DIFFERENCES_SHOWN:
            yield f"the {kind} contract differs in {some([name for name, _, _ in found])}"
        else:
            yield from (_change(f"{kind} contract, {name}", was, now) for name, was, now in found)


def _replacement(inputs: Inputs, kind: str, before: Provenance) -> list[str]:
    """The settings that have changed a contract, if they name another checkpoint for it."""
    old, new = before.contracts.get(kind), inputs.known_contract(kind)
    if old is None or (new and new.fingerprint == old.fingerprint):
        return []
    prefix, settings = f"{kind}_" * (kind in SCORERS), inputs.pinned_settings
    for name in (f"{prefix}model", f"{prefix}revision"):
        if moved := list(_settings(before.settings, settings.pick(name))):
            # The contract would have shown these.
            others = (
                n for n in ModelSettings.model_fields if n not in (*MODEL_PLACES, *WORKED_OUT)
            )
            return [*moved, *_settings(before.settings, settings.pick(*others))]
    return []


def _change(what: str, old: Any, new: Any) -> str:
    return f"{what}: {_short(old)} -> {_short(new)}"


def _short(value: Any) -> str:
    is_digest = isinstance(value, str) and re.fullmatch(r"[0-9a-f]{64}", value)
    return value[:12] if is_digest else repr(value)
