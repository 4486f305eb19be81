"""A cache's pictures one by one, as timm's `NaFlexMapDatasetWrapper` takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import Dataset

from mm_assets.errors import SettingsError

if TYPE_CHECKING:
    from PIL import Image

    from mm_assets.reader.cache import Cache
    from mm_assets.sources.records import Role


class ImageDataset(Dataset):
    """Each picture, or each of one `role`, with its config's place in `classes` as the label."""

    def __init__(self, cache: Cache, role: Role | None = None) -> None:
        manifest = cache.manifest
        total = manifest["images"].to_numpy(np.int64)
        observed = total - manifest["generated_images"].to_numpy(np.int64)
        none = np.zeros_like(total)
        spans = {
            None: (none, total),
            "observation": (none, observed),
            "generated_state": (observed, total),
        }
        if role not in spans:
            raise SettingsError(f"role must be observation, generated_state or None, not {role!r}.")
        self._cache = cache
        self._firsts, stops = spans[role]
        self._bounds = np.append(0, (stops - self._firsts).cumsum())
        self._labels, names = manifest["config"].astype(str).factorize(sort=True)
        self.classes: list[str] = list(names)
        if len(self):
            # timm turns every error into a warning, so a missing source would be an empty epoch.
            self[0]

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        index = range(len(self))[index]
        sample = int(np.searchsorted(self._bounds, index, side="right")) - 1
        number = int(self._firsts[sample] + index - self._bounds[sample])
        return self._cache.image(sample, number), int(self._labels[sample])
