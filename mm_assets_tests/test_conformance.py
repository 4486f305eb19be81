"""Whole builds against answers made with UniAR's own code."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mm_assets import open_cache
from mm_assets_tests.kit.project import Project

SETTINGS = {
    "legacy": {},
    "short": {"max_sequence_length": 1200},
    "grid16": {"profile": "understanding_input_grid16_target"},
}


def build(conformance, folder, corpus, **settings):
    project = Project(folder, conformance / "model")
    project.source = conformance / corpus / "source"
    if corpus == "real":
        settings["overlay"] = conformance / corpus / "overlay"
    return project.build_by_command(**settings), open_cache(project.store)


def expected(conformance, corpus, name):
    folder = conformance / corpus / "expected"
    rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
    return rows, load_file(folder / f"{name}.safetensors")


def agreeing_bits(item, tensors):
    ours = item["visual_codes_packed"].numpy()[::7]
    return np.unpackbits(ours ^ tensors[f"{item['sample_id']}/codes"]) == 0


@pytest.mark.parametrize(
    ("corpus", "name"),
    [
        ("edge", "legacy"),
        *(pytest.param("edge", name, marks=pytest.mark.slow) for name in ("short", "grid16")),
        *(pytest.param("real", name, marks=pytest.mark.slow) for name in SETTINGS),
    ],
)
def test_a_build_gives_the_expected_cache(conformance, tmp_path, corpus, name):
    result, cache = build(conformance, tmp_path, corpus, precision="float32", **SETTINGS[name])
    rows, tensors = expected(conformance, corpus, name)

    rejected = {row["sample_id"]: row["rejected"] for row in rows if "rejected" in row}
    assert dict(zip(cache.rejects["sample_id"], cache.rejects["reason"], strict=True)) == rejected
    assert (result["rows"], result["rejected"]) == (len(rows) - len(rejected), len(rejected))
    for row in (row for row in rows if "rejected" not in row):
        item = cache.by_id(row["sample_id"])
        found = {
            **item,
            **item["source"],
            **item["source_anomalies"],
            "selected_cap": item["preprocessing"]["selected_cap"],
            "image_grid_thw": item["image_grid_thw"].tolist(),
            "sequence_length": len(item["input_ids"]),
            "case": row.get("case"),
        }
        assert {key: found[key] for key in row} == row
        if row.get("case") == "control_tokens_in_text":
            # <|im_start|> to <image_gen>, with the pads taken out.
            controls = [i for i in item["input_ids"].tolist() if i >= 151643 and i != 151655]
            user, assistant = [151644, 151652, 151653, 151645], [151657, 151652, 151653, 151645]
            assert controls == [*user, 151644, *assistant]
            continue
        for part in ("input_ids", "labels"):
            assert item[part].tolist() == tensors[f"{row['sample_id']}/{part}"].tolist()
        assert agreeing_bits(item, tensors).mean() >= 0.999


@pytest.mark.slow
def test_bfloat16_codes_stay_within_the_tolerance(conformance, tmp_path):
    _, cache = build(conformance, tmp_path, "real", **SETTINGS["short"])
    _, tensors = expected(conformance, "real", "short")
    assert np.concatenate([agreeing_bits(item, tensors) for item in cache]).mean() >= 0.995
