import pytest

from mm_assets.io import digests, local
from mm_assets_tests.kit.corpus import png, write_rows
from mm_assets_tests.kit.validation import results


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Validates rows that lie beside `1.png`, `2.png` and `3.png`, each as wide as its name."""
    # Each call opens the source anew and remembers nothing, so no stamp need wait for the clock.
    monkeypatch.setattr(local, "settled_stamp", digests.stamp)
    for width in (1, 2, 3):
        (tmp_path / f"{width}.png").write_bytes(png(width, (width, 8)))

    def validated(*rows, name="a.jsonl", **settings):
        return results(write_rows(tmp_path / name, rows), **settings)

    return validated
