"""Croissant 1.0 metadata. Its files' addresses count from the store."""

from typing import Any

from mm_assets.report.card.facts import CardFacts, DatasetFacts
from mm_assets.store.records import FileRef

_CROISSANT = "http://mlcommons.org/croissant/"
_TERMS = (
    "citeAs column extract field fileObject fileProperty fileSet format includes isLiveDataset "
    "jsonPath key md5 parentField path recordSet references regex repeated replace samplingRate "
    "separator source subField transform equivalentProperty"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": _CROISSANT,
    "rai": f"{_CROISSANT}RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: {"@id": f"cr:{term}", "@type": "@json"} for term in ("data", "examples")},
    **{term: f"cr:{term}" for term in _TERMS.split()},
}
_PLACE = {"sample_id": "Text", "shard": "Text", "row": "Integer"}
_LISTED = _PLACE | {
    "config": "Text",
    "split": "Text",
    "sequence_length": "Integer",
    "images": "Integer",
}
_OF_CLIPS = {"videos": "Integer", "video_seconds": "Float"}
_ABSENT = _PLACE | {"reason": "Text", "detail": "Text"}


def croissant(facts: CardFacts) -> dict[str, Any]:
    release, provenance = facts.release, facts.provenance
    listed = _LISTED | (_OF_CLIPS if provenance.summary.get("video_uses") else {})
    tables = {"manifest": (release.manifest, listed), "rejects": (release.rejects, _ABSENT)}
    # That table says which rows are excluded, and in some releases why.
    excludes = any(why == "excluded" for why, *_ in facts.absent)
    if (file := release.attachments.get("left_out")) and not excludes:
        tables["left_out"] = (file, _ABSENT)
    absent = [f"{rows} {why} ({said})" for why, said, rows in facts.absent]
    citations = [one.credit.citation for one in facts.datasets if one.credit.citation]
    return {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": f"{_CROISSANT}1.0",
        "name": f"mm-assets-{release.id}",
        "description": f"A training cache of {provenance.summary['rows']} samples.",
        "identifier": release.id,
        "version": f"1.0.0+{release.id}",
        "datePublished": f"{provenance.created_at:%Y-%m-%d}",
        "license": facts.licenses,
        "citeAs": "\n\n".join(citations) or f"mm-assets release {release.id}",
        "isBasedOn": list(map(_dataset, facts.datasets)),
        "rai:dataManipulationProtocol": "; ".join(absent) or "Every source row is a sample.",
        "rai:dataPreprocessingProtocol": [
            f"{kind} contract {fingerprint}, of {model} at {revision}"
            for kind, model, revision, fingerprint in facts.contracts
        ],
        "distribution": [_file(name, file) for name, (file, _) in tables.items()],
        "recordSet": [_records(name, columns) for name, (_, columns) in tables.items()],
    }


def _dataset(dataset: DatasetFacts) -> dict[str, Any]:
    credit, counts = dataset.credit, ", ".join(f"{n} {what}" for what, n in dataset.counts.items())
    known = {
        "@type": "sc:CreativeWork",
        "name": dataset.name,
        "description": f"From {dataset.origin}, with weight {credit.weight}: {counts}.",
        "url": credit.url,
        "version": dataset.revision,
        "license": credit.license,
        "citation": credit.citation,
        "hasPart": [
            {"@type": "sc:MediaObject", "name": path, "sha256": sha256, "size": f"{rows} rows"}
            for path, (rows, sha256) in dataset.files.items()
        ],
    }
    return {name: value for name, value in known.items() if value}


def _file(name: str, file: FileRef) -> dict[str, Any]:
    return {
        "@type": "cr:FileObject",
        "@id": f"{name}.parquet",
        "name": f"{name}.parquet",
        "contentUrl": file.name,
        "contentSize": f"{file.size} B",
        "encodingFormat": "application/x-parquet",
        "sha256": file.sha256,
    }


def _records(name: str, columns: dict[str, str]) -> dict[str, Any]:
    fields = [
        {
            "@type": "cr:Field",
            "@id": f"{name}/{column}",
            "name": column,
            "dataType": f"sc:{kind}",
            "source": {"fileObject": {"@id": f"{name}.parquet"}, "extract": {"column": column}},
        }
        for column, kind in columns.items()
    ]
    return {"@type": "cr:RecordSet", "@id": name, "name": name, "field": fields}
