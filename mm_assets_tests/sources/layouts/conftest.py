import pytest

from mm_assets_tests.kit.corpus import png, write_rows
from mm_assets_tests.kit.validation import results


@pytest.fixture
def read(tmp_path):
    """Validates rows that lie beside `1.png`, `2.png` and `3.png`, each as wide as its name."""
    for width in (1, 2, 3):
        (tmp_path / f"{width}.png").write_bytes(png(width, (width, 8)))

    def validated(*rows, name="a.jsonl", **settings):
        return results(write_rows(tmp_path / name, rows), **settings)

    return validated
