import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from mm_assets.encoders.model import Model
from mm_assets.errors import RowRejected
from mm_assets.io.digests import Memo
from mm_assets.settings.fields import Settings
from mm_assets.sources.containers.base import Record
from mm_assets.sources.layouts.zebra import Zebra
from mm_assets.sources.pictures.decoding import decode_image
from mm_assets_tests.kit.conversations import converse, model_of, render

VARIANTS = {
    "legacy": {},
    "short": {"max_sequence_length": 1200},
    "grid16": {"profile": "understanding_input_grid16_target"},
}
TEXTS = ("Question", "Text Reasoning Trace", "Final Answer")


def fit(family, renderer, settings, row):
    turns = Zebra(settings).read(Record(0, row))
    images = [
        (*decode_image(picture.content, "visual").size, role)
        for picture, role in zip(turns.media, turns.image_roles, strict=True)
    ]
    for cap in family.geometry.caps:
        sizings = [family.geometry.sizing(*image, cap) for image in images]
        rendered = render(family, turns, sizings, renderer)
        if len(rendered.input_ids) <= family.settings.max_sequence_length:
            return cap, sizings, rendered
    raise RowRejected("context_overflow", "")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("corpus", ["edge", pytest.param("real", marks=pytest.mark.slow)])
def test_caps_grids_ids_and_labels_are_the_expected_ones(conformance, corpus, variant):
    settings = Settings(model=str(conformance / "model"), **VARIANTS[variant])
    family = Model(settings, Memo(None)).family
    renderer = family.template()
    folder = conformance / corpus
    tensors = load_file(folder / f"expected/{variant}.safetensors")
    shards = {}
    compared = 0
    for line in (folder / f"expected/{variant}.jsonl").read_text().splitlines():
        expected = json.loads(line)
        if expected["shard"] not in shards:
            path = folder / "source" / expected["shard"]
            rows = pq.read_table(path).to_pylist()
            if "Graph" in expected["shard"]:
                rows = pq.read_table(folder / "overlay/data" / path.name).to_pylist()
            shards[expected["shard"]] = rows
        row = shards[expected["shard"]][expected["row"]]
        if expected.get("rejected") in ("extreme_aspect_ratio", "context_overflow"):
            with pytest.raises(RowRejected, match=expected["rejected"]):
                fit(family, renderer, settings, row)
        elif f"{expected['sample_id']}/input_ids" in tensors:
            cap, sizings, rendered = fit(family, renderer, settings, row)
            assert cap == expected["selected_cap"]
            assert [list(sizing.grid) for sizing in sizings] == expected["image_grid_thw"]
            assert rendered.reply_spans[0][0] == expected["prefix_length"]
            for name in ("input_ids", "labels"):
                wanted = tensors[f"{expected['sample_id']}/{name}"]
                np.testing.assert_array_equal(getattr(rendered, name), wanted)
            compared += 1
    assert compared > 20


@pytest.mark.slow
def test_real_rows_get_the_ids_of_smolvlms_own_processor(conformance):
    from transformers import AutoProcessor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    family = model_of(name, image_splitting=False).family
    processor = AutoProcessor.from_pretrained(name)
    paths = (conformance / "real/source").glob("*/*.parquet")
    rows = [row for path in paths for row in pq.read_table(path, columns=list(TEXTS)).to_pylist()]
    assert len(rows) == 61
    for row in rows:
        turns = Zebra(Settings(answer_format="\n{answer}")).read(Record(0, row))
        ours = converse(family, turns, [(32, 32)] * len(turns.media))
        theirs = ours.processed(processor, do_image_splitting=False, do_resize=False)
        assert ours.rendered.input_ids.tolist() == theirs["input_ids"][0].tolist()
