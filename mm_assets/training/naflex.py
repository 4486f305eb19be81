"""A cache's pictures one by one, as timm's `NaFlexMapDatasetWrapper` takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import Dataset

from mm_assets.errors import SettingsError

if TYPE_CHECKING:
    from PIL import Image

    from mm_assets.conversation import ImageRole
    from mm_assets.reader.cache import Cache


class ImageDataset(Dataset):
    """Each picture, or each of one `role`, with its config's place in `classes` as the label."""

    def __init__(self, cache: Cache, role: ImageRole | None = None) -> None:
        cache.require_split()
        manifest = cache.manifest
        total = manifest["images"].to_numpy(np.int64)
        generated = manifest["generated_images"].to_numpy(np.int64)
        counts = {None: total, "observation": total - generated, "generated_state": generated}
        if role not in counts:
            raise SettingsError(f"role must be observation, generated_state or None, not {role!r}.")
        self._cache, self._role = cache, role
        self._bounds = np.append(0, counts[role].cumsum())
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
        roles = enumerate(self._cache[sample]["image_roles"])
        number = [n for n, role in roles if self._role in (None, role)][
            index - self._bounds[sample]
        ]
        return self._cache.image(sample, number), int(self._labels[sample])
