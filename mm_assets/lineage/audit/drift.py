"""Whether the source and the model are still what a release was made from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from mm_assets.encoders.model import Model
from mm_assets.errors import MMAssetsError, SettingsError, ShardChanged
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.settings import Settings
from mm_assets.settings.datasets import DATASET
from mm_assets.settings.fields import MODELS, SCORERS, SOURCE_PLACES
from mm_assets.settings.resolution import flag_layer, merge
from mm_assets.sources.identity import parse_partition_key
from mm_assets.sources.mix import Mix
from mm_assets.store.contract import Contract, differences
from mm_assets.store.last_build import LAST_BUILD, resume_settings
from mm_assets.store.releases import Provenance
from mm_assets.store.store import Store
from mm_assets.threads import core_count, map_ahead

State = Literal["unchanged", "drifted", "out of reach", "unknown", "not checked"]


@dataclass(frozen=True)
class Drift:
    state: State
    notes: tuple[str, ...] = ()


def settings_today(store: Store, provenance: Provenance, flags: Mapping[str, Any]) -> Settings:
    """The release's own settings, with the locations and device of `flags` or the last build."""
    recorded = provenance.as_settings(store.location)
    today: dict[str, Any] = {}
    # The last build's settings are a convenience, and an audit does not depend on them.
    with suppress(MMAssetsError, OSError):
        if store.read(LAST_BUILD) is not None:
            last = resume_settings({"store": store.location}).settings
            shared = [name for name in recorded.dataset_names if name in last.dataset_names]
            places = {name: last.of(name).pick(*SOURCE_PLACES).items() for name in shared}
            today = recorded.moved({n: {k: v for k, v in own if v} for n, own in places.items()})
            today |= last.pick("device")
            for model, revision in MODELS.items():
                if getattr(last, model) and getattr(recorded, model):
                    today |= last.pick(model, revision)
    given = merge([flag_layer(flags)], None).settings.pick(*flags)
    unpinned = {revision: None for model, revision in MODELS.items() if model in given}
    settings = recorded.model_copy(update=today | unpinned)
    named = {name: given.pop(name) for name in SOURCE_PLACES if name in given}
    if named and DATASET not in settings.dataset_names:
        raise SettingsError(
            "The release has several datasets. Give their places in mm-assets.toml."
        )
    return settings.model_copy(update=given | settings.moved({DATASET: named}))


def source_drift(evidence: Evidence, settings: Settings) -> Drift:
    """Reads only shards that this store has not seen as they are now."""
    made = evidence.provenance.shard_receipts
    try:
        source = Mix(settings, evidence.store.files.memo)
        listed = [shard.path for shard in source.shards()]
    except (MMAssetsError, OSError) as error:
        return Drift("out of reach", (str(error),))

    def compare(shard: str) -> Drift:
        key = made[shard].get("graph_overlay", "")
        if (receipt := evidence.receipts.get(("graph_overlay", key))) is None:
            return Drift("unknown", (f"{shard} has no receipt to be compared with.",))
        read = receipt.spec.inputs
        try:
            facts = source.inspect(shard)
            file = evidence.provenance.shard_digests.get(facts.path)
            recorded = (read.get("shard"), int(read.get("first_row", 0)), read.get("pictures"))
            if facts.digests != recorded or file not in (
                None,
                source.of(shard).file_digest(facts.path),
            ):
                return Drift("drifted", (f"{facts.path} has changed.",))
            if read.get("description") not in (None, facts.description_sha256):
                return Drift("drifted", (f"The dataset_info.json of {facts.path} has changed.",))
            overlay = source.overlay_for(facts)
        except ShardChanged as changed:
            return Drift("drifted", (f"{changed.args[0]} has changed.",))
        except (MMAssetsError, OSError) as error:
            return Drift("out of reach", (str(error),))
        now = (overlay.sha256, overlay.pictures_sha256) if overlay else (None, None)
        if now != (read.get("overlay"), read.get("overlay_pictures")):
            return Drift("drifted", (f"The overlay of {shard} has changed.",))
        return Drift("unchanged")

    paths, present = {key: parse_partition_key(key)[0] for key in made}, set(listed)
    kept = [key for key, path in paths.items() if path in present]
    notes = [f"{path} is gone." for path in paths.values() if path not in present]
    notes += [f"{s} is new." for s in listed[: settings.max_source_shards] if s not in made]
    compared = map_ahead(compare, kept, core_count(), 4 * core_count())
    return _worst([Drift("drifted" if notes else "unchanged", tuple(notes)), *compared])


def model_drift(evidence: Evidence, settings: Settings) -> Drift:
    """Fetches no weights."""
    model = Model(settings, evidence.store.files.memo)
    return _worst(list(_compare_contracts(model, evidence.provenance.contracts)))


def _compare_contracts(model: Model, made: Mapping[str, Contract]) -> Iterator[Drift]:
    for kind, old in made.items():
        if kind not in ("tokenizer", "encoder", *SCORERS):
            yield Drift("unknown", (f"This mm-assets cannot make a {kind} contract.",))
            continue
        try:
            new = model.contract(kind, fetch=False)
        except (MMAssetsError, OSError) as error:
            yield Drift("out of reach", (str(error),))
            continue
        if new is None:
            revision = model.pinned().get(f"{kind}_revision" if kind in SCORERS else "revision")
            if revision != old.details["revision"]:
                yield Drift(
                    "unknown",
                    (f"The {kind} is now at commit {revision}, whose weights were not fetched.",),
                )
        elif changed := [name for name, _, _ in differences(old.identity, new.identity)]:
            yield Drift("drifted", (f"The {kind} contract differs in {', '.join(changed)}.",))


def _worst(found: list[Drift]) -> Drift:
    order: tuple[State, ...] = ("drifted", "out of reach", "unknown")
    states = {drift.state for drift in found}
    state: State = next((state for state in order if state in states), "unchanged")
    return Drift(state, tuple(dict.fromkeys(note for drift in found for note in drift.notes)))
