import pytest

from mm_assets.encoders.uniar.encoder import UniAREncoder


@pytest.fixture
def encoded(monkeypatch):
    """Builds, and returns how many images went through the tower, counted at the tower."""
    grids_seen = []
    encode = UniAREncoder.encode

    def spy(self, pixels, grids):
        grids_seen.extend(grids)
        return encode(self, pixels, grids)

    def build(project, **settings):
        grids_seen.clear()
        result = project.build(**settings)
        assert result["images_encoded"] == len(grids_seen)
        return len(grids_seen)

    monkeypatch.setattr(UniAREncoder, "encode", spy)
    return build
