"""Whether the source and the model are still what a release was made from."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from mm_assets.encoders.model import Model
from mm_assets.errors import MMAssetsError, SettingsError, ShardChanged
from mm_assets.io.listings import Listings
from mm_assets.lineage.audit.evidence import Evidence
from mm_assets.settings import Settings
from mm_assets.settings.datasets import DATASET
from mm_assets.settings.fields import MODELS, SCORERS, SOURCE_PLACES
from mm_assets.settings.resolution import flag_layer, merge
from mm_assets.sources.identity import parse_partition_key
from mm_assets.sources.source import Source
from mm_assets.store.contract import differences
from mm_assets.store.last_build import LAST_BUILD, resume_settings
from mm_assets.store.records import Damaged
from mm_assets.store.releases import Provenance
from mm_assets.store.store import Store
from mm_assets.threads import core_count, map_ahead

State = Literal["unchanged", "drifted", "out of reach", "unknown", "not checked"]
Finding = tuple[State, str]
"""A state other than `unchanged`, and why."""


def summed_up(findings: Iterable[Finding]) -> tuple[State, tuple[str, ...]]:
    """The worst state, and each note once."""
    states = {note: state for state, note in findings}
    order: tuple[State, ...] = ("drifted", "out of reach", "unknown")
    return next((one for one in order if one in states.values()), "unchanged"), tuple(states)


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


def source_drift(evidence: Evidence, settings: Settings) -> Iterator[Finding]:
    """Reads only shards that this store has not seen as they are now."""
    paths = {key: parse_partition_key(key)[0] for key in evidence.provenance.partition_receipts}
    try:
        source = Source(settings, evidence.store.files.memo, Listings())
        listed = [shard.path for shard in source.shards()]
    except (MMAssetsError, OSError) as error:
        yield "out of reach", str(error)
        return

    def compare(key: str) -> Finding | None:
        try:
            change = _change(evidence, source, key)
        except Damaged:
            return "unknown", f"{key} has no receipt to be compared with."
        except ShardChanged as changed:
            change = changed.args[0]
        except (MMAssetsError, OSError) as error:
            return "out of reach", str(error)
        return ("drifted", f"{change} has changed.") if change else None

    present = set(listed)
    yield from (("drifted", f"{path} is gone.") for path in paths.values() if path not in present)
    for path in listed[: settings.max_source_shards]:
        if path not in paths:
            yield "drifted", f"{path} is new."
    kept = [key for key, path in paths.items() if path in present]
    yield from filter(None, map_ahead(compare, kept, core_count(), 4 * core_count()))


def _change(evidence: Evidence, source: Source, key: str) -> str | None:
    """Which of a partition's files is not as it was read."""
    read, facts = evidence.receipt("graph_overlay", key).spec.inputs, source.inspect(key)
    recorded = read.get("shard"), int(read.get("first_row", 0)), read.get("pictures")
    file = evidence.provenance.shard_digests.get(facts.path)
    if facts.digests != recorded or (file and file != source.file_digest(facts.path)):
        return facts.path
    if read.get("description") not in (None, facts.description_sha256):
        return f"The dataset_info.json of {facts.path}"
    overlay = source.overlay_for(facts)
    now = (overlay.sha256, overlay.pictures_sha256) if overlay else (None, None)
    return (
        None
        if now == (read.get("overlay"), read.get("overlay_pictures"))
        else f"The overlay of {key}"
    )


def model_drift(evidence: Evidence, settings: Settings) -> Iterator[Finding]:
    """Fetches no weights."""
    model = Model(settings, evidence.store.files.memo)
    for kind, old in evidence.provenance.contracts.items():
        if kind not in ("tokenizer", "encoder", *SCORERS):
            yield "unknown", f"This mm-assets cannot make a {kind} contract."
            continue
        try:
            new = model.contract(kind, fetch=False)
        except (MMAssetsError, OSError) as error:
            yield "out of reach", str(error)
            continue
        if new is None:
            commit = model.pinned().get(f"{kind}_revision" if kind in SCORERS else "revision")
            if commit != old.details["revision"]:
                yield (
                    "unknown",
                    f"The {kind} is now at commit {commit}, whose weights were not fetched.",
                )
        elif changed := [name for name, _, _ in differences(old.identity, new.identity)]:
            yield "drifted", f"The {kind} contract differs in {', '.join(changed)}."
