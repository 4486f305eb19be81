"""A release's dataset card and Croissant metadata, from the store alone."""

import json
from dataclasses import dataclass
from pathlib import Path

from mm_assets.errors import SettingsError
from mm_assets.report.card.croissant import croissant
from mm_assets.report.card.facts import CardFacts, gather_facts
from mm_assets.report.card.markdown import SIGNATURE, markdown
from mm_assets.store.store import Store


@dataclass(frozen=True)
class WrittenCard:
    release: str
    card: str
    croissant: str
    licenses: dict[str, str | None]
    warnings: list[str]


def write_card(
    store: Store, release_id: str, folder: Path, facts: CardFacts | None = None
) -> WrittenCard:
    facts = facts or gather_facts(store, release_id)
    card, metadata = folder / "README.md", folder / "croissant.json"
    try:
        for path, sign in ((card, SIGNATURE), (metadata, '"name": "mm-assets-')):
            if path.exists() and sign.encode() not in path.read_bytes():
                raise SettingsError(
                    f"{path} is not a card of ours. Name another folder with --output."
                )
        folder.mkdir(parents=True, exist_ok=True)
        card.write_text(markdown(facts), encoding="utf-8")
        metadata.write_text(json.dumps(croissant(facts), indent=1) + "\n")
    except OSError as error:
        raise SettingsError(
            f"{folder} cannot be written: {error.strerror}. Name another folder with --output."
        ) from error
    licenses = {one.name: one.credit.license for one in facts.datasets}
    return WrittenCard(release_id, str(card), str(metadata), licenses, facts.warnings)
