"""What a checkpoint says of the data that it was trained on, and the pin that keeps that data."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm_assets.errors import SettingsError, StoreError
from mm_assets.io.digests import digest_json
from mm_assets.reader.cache import Cache
from mm_assets.reader.facts import contracts_of, pin_release, selection_digest
from mm_assets.store.contract import differences
from mm_assets.store.files.exported import ReadOnly

RECORD = "mm-assets.json"
_log = logging.getLogger("mm_assets")


def write_record(folder: str, cache: Cache, batching: Mapping[str, Any]) -> None:
    record = {
        "release": cache.release,
        "order": _order(cache, batching),
        "contracts": {
            kind: {"fingerprint": one.fingerprint, "identity": one.identity}
            for kind, one in contracts_of(cache).items()
        },
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, RECORD).write_text(json.dumps(record, indent=1) + "\n")


def read_record(folder: str) -> dict[str, Any]:
    path = Path(folder, RECORD)
    try:
        record = json.loads(path.read_bytes())
        return {"release": record["release"], "order": record["order"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(
            f"{path} cannot be read ({error}), so the checkpoint's place in the data is not known. "
            "Resume from a checkpoint of with_cache, or set ignore_data_skip=True."
        ) from None


def require_order(record: Mapping[str, Any], cache: Cache, batching: Mapping[str, Any]) -> None:
    if changed := list(differences(record["order"], _order(cache, batching))):
        listed = "; ".join(f"{name} was {old} and is {new}" for name, old, new in changed)
        raise SettingsError(
            f"The checkpoint was trained on other batches: {listed}. Open release "
            f"{record['release']} and batch it as before, or set ignore_data_skip=True to start "
            "the epoch again."
        )


def pin_for(folder: str, cache: Cache) -> None:
    run = Path(folder).resolve()
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", run.name)[:60]
    try:
        pin_release(cache, f"training-{stem}-{digest_json([str(run), cache.release])[:6]}")
    except ReadOnly:
        pass  # Nothing removes the release of an export.
    except (OSError, StoreError) as error:
        _log.warning(
            'Release %s could not be pinned (%s), so gc may remove it. Run "mm-assets pin NAME %s" '
            "where the store can be written.",
            *(cache.release, error, cache.release),
        )


def _order(cache: Cache, batching: Mapping[str, Any]) -> dict[str, Any]:
    return {"samples": len(cache), "selection": selection_digest(cache), **batching}
