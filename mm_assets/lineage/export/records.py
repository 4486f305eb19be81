"""The records of an exported release, which name no local place and no host."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mm_assets.lineage.checks import require_sound
from mm_assets.lineage.inventory import Inventory, Sweep
from mm_assets.pipeline.inputs import Inputs, PartitionState
from mm_assets.pipeline.splits import UNIT_COLUMNS
from mm_assets.pipeline.steps import split_manifest
from mm_assets.pipeline.steps.cache_release import describe, release_spec
from mm_assets.settings.fields import MODELS, SOURCE_PLACES, SPLIT_SETTINGS
from mm_assets.store import releases
from mm_assets.store.contents import Contents
from mm_assets.store.formats.digests import WHOLE, as_digests, distinct, joined, places_in
from mm_assets.store.formats.tables import keep_table, read_table, tally
from mm_assets.store.ledger import PLACEMENT, as_placements, open_ledger
from mm_assets.store.receipts import Receipt
from mm_assets.store.records import FORMAT, FileRef
from mm_assets.store.releases import Provenance
from mm_assets.wording import WITHHELD

_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}/?")
_ADDRESSES = ("dask_scheduler", "pages_url")


def without_host(receipt: Receipt) -> Receipt:
    return receipt.model_copy(update={"run_info": receipt.run_info.without_host()})


def without_places(provenance: Provenance) -> Provenance:
    """Only a place on the Hub stays, since a reader can follow it."""
    contracts = {}
    for kind, contract in provenance.contracts.items():
        places = {
            n: _model(contract.details[n]) for n in contract.details.keys() & {"model", "base"}
        }
        contracts[kind] = contract.model_copy(update={"details": contract.details | places})
    settings: dict[str, Any] = _source(provenance.settings) | dict.fromkeys(_ADDRESSES)
    settings["datasets"] = {
        name: _source(one) for name, one in settings.get("datasets", {}).items()
    }
    settings["eval_sets"] = list(map(_source, settings.get("eval_sets", ())))
    for model, revision in MODELS.items():
        # A contract's place is absolute, where the setting's may pass for a Hub id.
        if used := contracts.get("encoder" if model == "model" else model.split("_")[0]):
            settings[model] = used.details["model"]
            settings[revision] = None if settings[model] == WITHHELD else used.details["revision"]
    changes = {"settings": settings, "contracts": contracts, "exclusions": []}
    return provenance.model_copy(update=changes | {"run_info": provenance.run_info.without_host()})


def _source(table: Mapping[str, Any]) -> dict[str, Any]:
    """A condition may quote what it leaves out."""
    named = (name for name in (*SOURCE_PLACES, "where") if table.get(name))
    return {**table, **{name: WITHHELD for name in named if not table[name].startswith("hf://")}}


def _model(place: str) -> str:
    if cached := _IN_HUB_CACHE.fullmatch(place):
        return "/".join(cached.groups())
    return WITHHELD if place.startswith("/") else place


def publish_export(
    contents: Contents,
    provenance: Provenance,
    inputs: Inputs,
    partitions: Sequence[PartitionState],
    splits: np.ndarray,
    key: str,
) -> str:
    """`provenance` is the original's, without its places."""
    origin, store = contents.store, inputs.store
    wholes = {stage: origin.receipt(stage, one) for stage, one in provenance.store_receipts.items()}
    manifest = _manifest(inputs, partitions, splits, wholes[split_manifest.NAME])
    wholes[split_manifest.NAME] = manifest
    for kind, file in contents.release.contracts.items():
        store.files.write(file.name, origin.checked(file).read_bytes())
        summary = {"summary": provenance.contracts[kind].details}
        wholes[f"{kind}_contract"] = wholes[f"{kind}_contract"].model_copy(update=summary)
    for receipt in wholes.values():
        store.commit(without_host(receipt))
    parts = zip(contents.release.partitions, partitions, strict=True)
    attached = {n: f for n, f in manifest.outputs.items() if n in split_manifest.ATTACHMENTS}
    release = contents.release.model_copy(
        update={
            "format": FORMAT,
            "description": describe(inputs),
            "partitions": [old.model_copy(update={"files": dict(p.files())}) for old, p in parts],
            "manifest": manifest.outputs["manifest"],
            "rejects": manifest.outputs["rejects"],
            "attachments": attached,
        }
    ).identified()
    changes = {
        "release": release.id,
        "exported_from": provenance.exported_from or contents.release.id,
        "spec": release_spec(inputs, partitions).reading(export=key),
        "settings": provenance.settings | inputs.settings.model_dump(exclude={"store"}),
        "store_receipts": {stage: receipt.spec.key for stage, receipt in wholes.items()},
        "partition_receipts": {
            one.key: {stage: r.spec.key for stage, r in one.receipts.items()} for one in partitions
        },
        "ledger": _ledger(contents, inputs, partitions),
        "summary": provenance.summary | manifest.summary,
    }
    releases.publish(store, release, provenance.model_copy(update=changes), require_sound)
    # A run that was killed may have left files that nothing names.
    inventory = Inventory(store)
    sweep = Sweep(
        inventory, [one for one in inventory.releases if one.id == release.id], set(), set()
    )
    sweep.remove({name for name, share in sweep.dead.items() if share})
    return release.id


def _manifest(
    inputs: Inputs, partitions: Sequence[PartitionState], splits: np.ndarray, old: Receipt
) -> Receipt:
    store, outputs, reasons = inputs.store, {}, {}
    if files := [file for one in partitions if (file := dict(one.files()).get("purged"))]:
        absent = pa.concat_tables(read_table(store, file) for file in files)
        absent = absent.sort_by([("shard", "ascending"), ("row", "ascending")])
        outputs["left_out"] = keep_table(store, split_manifest.NAME, absent)
        reasons = tally(absent["reason"])
    listed = split_manifest.list_samples(store, partitions, splits, np.ones(len(splits), np.bool_))
    return Receipt(
        spec=split_manifest.manifest_spec(inputs, partitions, splits, outputs.get("left_out")),
        outputs=outputs | listed.outputs,
        summary=old.summary | listed.summary | {"left_out": reasons},
        run_info=old.run_info,
    )


def _ledger(
    contents: Contents, inputs: Inputs, partitions: Sequence[PartitionState]
) -> list[FileRef]:
    """The placements of the exported samples. Any other is the digest of another row's prompt."""
    entries = (file for file in contents.provenance.ledger if "/entries/" in file.name)
    tables = (read_table(contents.store, file) for file in sorted(entries, key=lambda f: f.name))
    placements = joined(map(as_placements, tables), PLACEMENT)
    columns = list({*UNIT_COLUMNS[inputs.settings.split_unit], "prompt_id"})
    samples = (read_table(inputs.store, one.file("samples"), columns) for one in partitions)
    units = distinct(joined((as_digests(c, WHOLE) for one in samples for c in one.columns), WHOLE))
    ledger, written = open_ledger(inputs.store, inputs.settings.pick(*SPLIT_SETTINGS), ())
    ledger.append(placements[places_in(placements["unit"], units) >= 0][len(written) :])
    return ledger.files
