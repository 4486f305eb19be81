"""A release as a map-style dataset."""

from __future__ import annotations

import copy
import logging
import operator
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from inspect import currentframe
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from mm_assets.errors import ModelError, SettingsError, ShardChanged, ShardError
from mm_assets.libraries import require_library
from mm_assets.reader.checked import CheckedSamples
from mm_assets.reader.sample import Sample
from mm_assets.reader.sampling.coming import Leading
from mm_assets.reader.sampling.weights import share, weighted
from mm_assets.settings.datasets import DATASET
from mm_assets.sources.excluded import refuse_excluded
from mm_assets.store.contents import Contents
from mm_assets.store.files.local_copy import DEFAULT_GB, LocalCopy
from mm_assets.store.files.readers import hold_release, open_release, still_reading
from mm_assets.store.formats.tables import SPLITS, read_table
from mm_assets.store.releases import find_id
from mm_assets.store.store import Store

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import ArrayLike
    from PIL import Image

    from mm_assets.reader.pictures import SourcePictures

Moved = str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]] | None
ALL = "all"


def open_cache(
    store: str | os.PathLike[str] | Mapping[str, str],
    split: str | None = None,
    release: str | None = None,
    *,
    configs: Iterable[str] | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    source: Moved = None,
    overlay: Moved = None,
    image_root: Moved = None,
    local_copy: str | os.PathLike[str] | None = None,
    local_copy_gb: float = DEFAULT_GB,
) -> Cache:
    """Opens a release, the current one by default, and stays on it.

    `split="all"` is every split, held-out ones included. So is `split=None`, but only for look-ups:
    loaders and trainers refuse it. `source`, `overlay` and `image_root` matter only to `images`
    and `videos`, where they have moved since the build; with several datasets, each is a place by
    name. `local_copy` and `local_copy_gb` are the folder and the bound for what is downloaded from
    a store at a URL.
    """
    if isinstance(store, Mapping):  # As Dagster hands `cache_release` to an asset.
        release, store = release or store["release"], store["store"]
        if not release:
            raise SettingsError("That build published no release. Build without until.")
    if split not in (None, *SPLITS, ALL):
        raise SettingsError(f"There is no split {split!r}. Choose {', '.join(SPLITS)} or {ALL}.")
    opened = Store.existing(os.fspath(store), LocalCopy.at(local_copy, local_copy_gb))
    places = {"source": source, "overlay": overlay, "image_root": image_root}
    moved: dict[str, dict[str, str]] = {}
    for name, given in places.items():
        for dataset, place in (given if isinstance(given, Mapping) else {DATASET: given}).items():
            if place:
                moved.setdefault(dataset, {})[name] = os.fspath(place)
    chosen = [configs] if isinstance(configs, str) else configs and list(configs)
    return Cache(opened, find_id(opened, release), split, chosen, min_length, max_length, moved)


class Cache(Dataset[dict[str, Any]]):
    def __init__(
        self,
        store: Store,
        release: str,
        split: str | None,
        configs: Iterable[str] | None,
        min_length: int | None,
        max_length: int | None,
        moved: Mapping[str, Mapping[str, str]],
    ) -> None:
        self.release = release
        self._store, self._moved = store, moved
        self._filters: tuple[Any, Any, Any, Any] | None = (split, configs, min_length, max_length)
        contents = open_release(store, release, self, refuse_excluded)
        self._record, self._provenance = contents.release, contents.provenance
        if self._provenance.contracts["encoder"].details.get("untrained"):
            logging.getLogger("mm_assets").warning(
                "%s was encoded by the demo's untrained stand-in, so its codes are no use for "
                "training.",
                store.location,
            )
        self._listed, self._split = contents.index(), None if split == ALL else split
        self._chosen: np.ndarray | None = None
        """Its rows of the manifest, unless they are a whole split, which the index has."""
        if configs is not None or min_length or max_length is not None:
            rows, lengths = self._listed.of(self._split)
            keep = lengths >= (min_length or 0)
            if max_length is not None:
                keep &= lengths <= max_length
            if configs is not None:
                keep &= self._of_configs(configs)[self._listed.places[rows, 0]]
            self._chosen = rows[keep]
        self._unsplit = split is None

    def require_split(self) -> None:
        """Raises if it has held-out samples, and was opened without a split."""
        if self._unasked:
            raise SettingsError(
                f"The cache was opened without a split, and {self._unasked:,} of these "
                f"{len(self):,} samples are held out for validation or testing. Give open_cache "
                'split="train", or split="all" to load the held-out samples too.'
            )

    @cached_property
    def _unasked(self) -> int:
        """How many of its samples are held out, unless a split was named."""
        return int(np.count_nonzero(self._listed.splits[self._rows])) if self._unsplit else 0

    @cached_property
    def _rows(self) -> np.ndarray:
        return self._listed.of(self._split)[0] if self._chosen is None else self._chosen

    @cached_property
    def lengths(self) -> np.ndarray:
        if self._chosen is None:
            return self._weighted(self._listed.of(self._split)[1])
        return self._weighted(self._listed.of(None)[1][self._chosen])

    @property
    def weights(self) -> dict[str, float]:
        """How often an epoch shows each dataset's training samples."""
        return {name: credit.weight for name, credit in self._record.datasets.items()}

    def _weighted(self, lengths: np.ndarray) -> np.ndarray:
        shares, datasets = {}, np.array([part.dataset for part in self._record.partitions])
        for name, weight in self.weights.items():
            if weight != 1:
                own = (datasets == name)[self._listed.places[self._rows, 0]]
                if len(members := np.flatnonzero(own & (self._listed.splits[self._rows] == 0))):
                    shares[name] = share(members, weight)
        return weighted(lengths, shares)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Sample:
        if self._unasked and _within_a_loader():
            self.require_split()
        still_reading(self._store, self.release)
        if type(index) is Leading:
            rows = self._rows
            self._samples.expect(rows.item(one) for one in index.to_read() if one < len(rows))
        return self._samples.sample(self._rows.item(operator.index(index)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (dict(self[index].items()) for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        cached = {name for name, value in vars(Cache).items() if isinstance(value, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hold_release(self._store, self.release, self)

    def select(self, wanted: ArrayLike) -> Cache:
        """The samples that a mask picks, or those with these indexes or ids, in that order."""
        chosen = np.asarray(wanted)
        if chosen.dtype.kind in "UOT" and all(isinstance(one, str) for one in chosen.flat):
            chosen = np.array([self._index(one) for one in chosen.flat], np.int64)
        elif chosen.dtype == object and all(isinstance(one, bool) for one in chosen.flat):
            chosen = chosen.astype(bool)  # pandas 2.1 gives its own masks as objects.
        is_mask = chosen.dtype == np.bool_ and chosen.shape == (len(self),)
        if not is_mask and (chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu")):
            raise SettingsError(
                f"Give select sample ids, indexes, or a mask of {len(self)} values with no gaps."
            )
        subset = copy.copy(self)
        subset._filters = None
        subset._chosen = self._rows[chosen if is_mask else chosen.astype(int)]
        return subset

    def by_id(self, sample_id: str) -> dict[str, Any]:
        return dict(self[self._index(sample_id)].items())

    def _index(self, sample_id: str) -> int:
        wanted = sample_id.encode()
        ids, rows = self._listed.ids, self._rows
        place = bisect_left(self._id_order, wanted, key=lambda index: ids[rows[index]])
        if place == len(self) or ids[rows[self._id_order[place]]] != wanted:
            raise KeyError(
                f"{sample_id} is not among the {len(self)} samples opened from release "
                f'{self.release}. "mm-assets trace {sample_id}" says what became of it.'
            )
        return int(self._id_order[place])

    @cached_property
    def manifest(self) -> pd.DataFrame:
        """Row `i` describes `cache[i]`. A kept column whose name is taken is `metadata.NAME`."""
        from mm_assets.reader.manifest import manifest_frame

        return manifest_frame(Contents(self._store, self.release).manifest_pieces(), self._rows)

    @cached_property
    def rejects(self) -> pd.DataFrame:
        """Of the whole release, since a rejected row has no split."""
        return read_table(self._store, self._record.rejects).to_pandas()

    @cached_property
    def left_out(self) -> pd.DataFrame:
        """Of the whole release."""
        return Contents(self._store, self.release).left_out().to_pandas()

    @property
    def pad_token_id(self) -> int:
        return self._provenance.contracts["tokenizer"].identity["special_tokens"]["pad"]

    def verify(self, *, tokenizer: Any = None, model: Any = None) -> None:
        """Raises unless the cache was made with this tokenizer and this model's tower."""
        from mm_assets.encoders.verify import mismatches
        from mm_assets.reader.facts import has_clips

        if tokenizer is None and model is None:
            raise SettingsError("Give verify a tokenizer, a model or both.")
        made = self._provenance.contracts
        if found := mismatches(
            made["tokenizer"],
            made["encoder"],
            tokenizer=tokenizer,
            model=model,
            clips=has_clips(self),
        ):
            heading = f"Release {self.release} was made for {made['encoder'].details['model']}:"
            raise ModelError("\n".join([heading, *found]))

    def images(self, item: Mapping[str, Any]) -> list[Image.Image]:
        """The pictures that went to the image processor, in image order."""
        return self._read_images(item, range(len(item["image_roles"])))

    def image(self, index: int, image_index: int) -> Image.Image:
        return self._read_images(self[index], [image_index])[0]

    def videos(self, item: Mapping[str, Any]) -> list[np.ndarray]:
        """Each clip's chosen frames, before any resizing: uint8 (frames, height, width, 3)."""
        with self._source_files() as files:
            return [files.clip(item, n) for n in range(len(item["preprocessing"]["videos"]))]

    def _read_images(self, item: Mapping[str, Any], indexes: Sequence[int]) -> list[Image.Image]:
        with self._source_files() as files:
            return files.pictures(item, indexes)

    @contextmanager
    def _source_files(self) -> Iterator[SourcePictures]:
        try:
            yield self._pictures
        except ShardError as error:
            changed = isinstance(error, ShardChanged)
            cause = (
                f"{error.args[0]} has changed since the release was built." if changed else error
            )
            raise ShardError(
                f"{cause} Pixels come from the files that release {self.release} was built "
                "from; if those lie elsewhere, pass source=, overlay= or image_root= to open_cache."
            ) from error

    @cached_property
    def _pictures(self) -> SourcePictures:
        # Older Pillows resize some pictures to other pixels.
        require_library("pillow", "13.0", "Reading a cache's pictures")
        from mm_assets.reader.pictures import SourcePictures

        return SourcePictures(self._store, self._record, self._provenance, self._moved)

    @cached_property
    def _id_order(self) -> np.ndarray:
        return np.argsort(self._listed.ids[self._rows])

    @cached_property
    def _samples(self) -> CheckedSamples:
        contracts = self._provenance.contracts
        return CheckedSamples(self._store, self._record, contracts, self._listed, self._split)

    def _of_configs(self, configs: Iterable[str]) -> np.ndarray:
        """Whether each partition is."""
        wanted, known = list(configs), sorted({part.config for part in self._record.partitions})
        if unknown := [config for config in wanted if config not in known]:
            raise SettingsError(
                f"Release {self.release} has no config {unknown[0]!r}, only {known}."
            )
        return np.array([part.config in wanted for part in self._record.partitions])


def _within_a_loader() -> bool:
    """PyTorch gives a dataset no sign of it, and any dataset of the user's may stand between."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    return any(name.startswith("torch.utils.data._utils") for name in modules)
