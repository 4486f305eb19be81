import io

import pytest
from PIL import Image, TiffImagePlugin

from mm_assets_tests.kit.corpus import write_rows
from mm_assets_tests.kit.validation import results


@pytest.mark.parametrize(
    ("subfile_types", "detail"), [([0], None), ([0, 1, 4], None), ([2, 1, 2, 2], "of 3 pages")]
)
def test_a_tiff_of_several_pages_is_rejected_but_previews_are_no_pages(
    tmp_path, subfile_types, detail
):
    buffer = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(buffer) as writer:
        for kind in subfile_types:
            Image.new("RGB", (8, 8)).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
    (tmp_path / "scan.tif").write_bytes(buffer.getvalue())
    (found,) = results(write_rows(tmp_path / "a.jsonl", [{"image": "scan.tif", "text": "A page."}]))
    assert detail in found.detail if detail else found.conversation.media
