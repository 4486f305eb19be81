"""A Hugging Face dataset card."""

from collections.abc import Iterable, Iterator, Sequence

import yaml

from mm_assets.report.card.facts import CardFacts, DatasetFacts
from mm_assets.report.wording import code_block, code_span

SIGNATURE = "<!-- Written by mm-assets card. -->"


def markdown(facts: CardFacts) -> str:
    hub = [one.origin.split("@")[0] for one in facts.datasets if one.origin.startswith("hf://")]
    summary = facts.provenance.summary
    kinds = [kind for kind in ("image", "video") if summary.get(f"{kind}_uses")] or ["image"]
    header: dict[str, object] = {
        "pretty_name": f"Training cache {facts.release.id}",
        "license": [
            "-".join(name.lower().split()) for named in facts.licenses for name in named.split(", ")
        ],
        "task_categories": [f"{kind}-text-to-text" for kind in kinds],
        "tags": ["mm-assets"],
    }
    if facts.provenance.exported_from:
        header["viewer"] = False  # The Hub would take the store's tables for one dataset.
    if hub:
        header["source_datasets"] = [name.removeprefix("hf://datasets/") for name in hub]
    front = yaml.safe_dump(header, sort_keys=False, allow_unicode=True)
    return f"---\n{front}---\n\n" + "\n\n".join(_blocks(facts)) + "\n"


def _blocks(facts: CardFacts) -> Iterator[str]:
    provenance, datasets = facts.provenance, facts.datasets
    yield SIGNATURE
    yield f"# Training cache {facts.release.id}"
    yield (
        f"Token ids, labels and vision features of {provenance.summary['rows']:,} samples, first "
        f"published on {provenance.created_at:%Y-%m-%d}. Each dataset keeps its own licence."
        + " This is a trial of only some shards."
        * facts.release.partial
    )
    if provenance.exported_from:
        yield f"This is an export of release {code_span(provenance.exported_from)}."
    for warning in facts.warnings:
        yield f"**Warning:** {code_span(warning)}"
    yield "## Datasets and splits"
    yield _table(
        ["Dataset", "Licence", "Weight", *datasets[0].counts],
        (
            [one.name, one.credit.license or "unknown", one.credit.weight, *one.counts.values()]
            for one in datasets
        ),
    )
    for dataset in datasets:
        yield from _dataset(dataset)
    yield "## What was left out"
    absent = facts.absent
    yield (
        _table(["Reason", "Detail", "Rows"], absent) if absent else "Every source row is a sample."
    )
    yield "## Contracts"
    yield _table(["Contract", "Model", "Revision", "Fingerprint"], facts.contracts)


def _dataset(dataset: DatasetFacts) -> Iterator[str]:
    yield f"### {code_span(dataset.name)}"
    said = {"Origin": dataset.origin, "Revision": dataset.revision, "URL": dataset.credit.url}
    yield "\n".join(f"- {name}: {code_span(value)}" for name, value in said.items() if value)
    if dataset.credit.citation:
        yield code_block(dataset.credit.citation)
    yield _table(["File", "Rows", "SHA-256"], ([path, *of] for path, of in dataset.files.items()))


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, str):
            return code_span(value).replace("|", "\\|") if value else ""
        return f"{value:,}"

    lines = [headers, ["---"] * len(headers), *(list(map(cell, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
