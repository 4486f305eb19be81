import json

import pytest

from mm_assets.sources.identity import split_score
from mm_assets.sources.validation import Reject
from mm_assets_tests.kit.validation import results

FROM_LATER_STAGES = {"extreme_aspect_ratio", "context_overflow"}


@pytest.mark.parametrize("corpus", ["edge", "real"])
def test_ids_groups_roles_and_rejects_are_the_expected_ones(conformance, corpus):
    folder = conformance / corpus
    lines = (folder / "expected" / "legacy.jsonl").read_text().splitlines()
    expected = [json.loads(line) for line in lines]

    found = results(folder / "source", overlay=str(folder / "overlay"))

    assert [result.sample_id for result in found] == [row["sample_id"] for row in expected]
    for result, row in zip(found, expected, strict=True):
        if row.get("rejected") in FROM_LATER_STAGES:
            assert not isinstance(result, Reject)
        elif "rejected" in row:
            assert result.reason == row["rejected"]
        else:
            assert result.ids["group_id"] == row["group_id"]
            assert split_score(result.ids["group_id"]) == row["split_score"]
            assert result.conversation.image_roles == row["image_roles"]
