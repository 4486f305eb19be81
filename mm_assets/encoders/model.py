"""The checkpoints that the settings name: the one door from the stages into this package."""

import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from mm_assets.checkpoints.checkpoint import Checkpoint, local_folder, open_checkpoint
from mm_assets.checkpoints.files import CheckpointFolder
from mm_assets.encoders import contracts
from mm_assets.encoders.family import Family, tower_subfolder
from mm_assets.encoders.interface import UNIAR
from mm_assets.encoders.teacher.adapter import base_of, is_adapter, require_same_tower, with_adapter
from mm_assets.encoders.teacher.contract import require_same_clips, scorer_contract, scorer_family
from mm_assets.encoders.transformers.family import AnyModel
from mm_assets.encoders.uniar.family import UniAR
from mm_assets.errors import ModelError
from mm_assets.io.digests import Memo
from mm_assets.libraries import importing
from mm_assets.settings.fields import SCORERS, Settings
from mm_assets.store.contract import Contract
from mm_assets.threads import once

if TYPE_CHECKING:
    from mm_assets.encoders.teacher.scoring import Scorer


def family_of(checkpoint: Checkpoint, settings: Settings) -> Family:
    kind = UniAR if checkpoint.config.get("model_type") == UNIAR else AnyModel
    return kind(checkpoint, settings)


class Model:
    """Reads nothing until asked, then keeps to the files that it first saw. Safe for threads."""

    def __init__(self, settings: Settings, memo: Memo) -> None:
        self._settings, self._memo = settings, memo
        self._checkpoints: dict[str, Checkpoint] = {}
        self._contracts: dict[str, Contract | None] = {}
        self._contracting = threading.Lock()

    @property
    @once
    def family(self) -> Family:
        if is_adapter(checkpoint := self._checkpoint()):
            raise ModelError(
                f"{checkpoint} is an adapter. Give its base model as model. The adapter can be the "
                "reference_model or the teacher_model."
            )
        return family_of(checkpoint, self._settings)

    def pinned(self) -> dict[str, str]:
        """The settings that make another `Model` read the same commits of the Hub."""
        prefixes = ("", *(f"{kind}_" for kind in self._settings.scorers))
        files = {f"{prefix}revision": self._checkpoint(prefix).files for prefix in prefixes}
        return {
            n: one.revision for n, one in files.items() if not isinstance(one, CheckpointFolder)
        }

    def changed_at(self) -> float:
        """When a local checkpoint's files last changed; 0 if there is none."""
        settings = self._settings
        places = [
            (settings.model, ""),
            (settings.model, tower_subfolder(settings)),
            *((getattr(settings, f"{kind}_model"), "") for kind in SCORERS),
        ]
        times = [
            folder.changed_at(subfolder)
            for location, subfolder in places
            if location and (folder := local_folder(location))
        ]
        return max(times, default=0.0)

    def contract(self, kind: str, fetch: bool = True) -> Contract | None:
        """None without that scorer, or if `fetch` is off and weights would have to be fetched."""
        with self._contracting:
            if self._contracts.get(kind) is None:
                with importing():
                    self._contracts[kind] = self._make_contract(kind, fetch)
            return self._contracts[kind]

    def proof(self, media_kinds: Collection[str]) -> dict[str, Any]:
        """`passed` is None, with a `reason`, if there is nothing to hold the cache against."""
        if not isinstance(family := self.family, AnyModel):
            return {"passed": None, "reason": "transformers cannot run UniAR"}
        if not media_kinds:
            return {"passed": None, "reason": "the cache holds only text"}
        from mm_assets.encoders.proof import prove

        return prove(family, "video" in media_kinds)

    def require_scorers(self, clips: bool = False) -> None:
        """Raises unless each fits the model, as far as no weights but an adapter's tell."""
        for kind in self._settings.scorers:
            try:
                scorer = self._scorer(kind)
                if adapter := self._adapter(kind):
                    require_same_tower(adapter, scorer.checkpoint)
                if clips:
                    require_same_clips(kind, scorer, self.family)
            except ModelError as error:
                raise ModelError(f"Setting {kind}_model: {error}") from error

    def load_scorer(self, kind: str, device: str) -> "Scorer":
        from mm_assets.encoders.teacher.scoring import Scorer

        scorer, adapter = self._scorer(kind), self._adapter(kind)
        return Scorer(kind, scorer, adapter, self._settings.teacher_top_k, device)

    def _make_contract(self, kind: str, fetch: bool) -> Contract | None:
        if kind == "tokenizer":
            return contracts.tokenizer_contract(self.family)
        if kind == "encoder":
            return contracts.encoder_contract(self.family, fetch)
        if kind not in self._settings.scorers:
            return None
        own = {"k": self._settings.teacher_top_k} if kind == "teacher" else {}
        contract = scorer_contract(kind, self._scorer(kind), own, fetch)
        adapter = self._adapter(kind)
        return with_adapter(contract, adapter, fetch) if contract and adapter else contract

    def _checkpoint(self, prefix: str = "") -> Checkpoint:
        """That of the settings `model` and `revision`, with this before their names."""
        if prefix not in self._checkpoints:
            location, revision = (
                getattr(self._settings, prefix + n) for n in ("model", "revision")
            )
            # Another thread may have been first.
            self._checkpoints.setdefault(prefix, open_checkpoint(location, revision, self._memo))
        return self._checkpoints[prefix]

    def _adapter(self, kind: str) -> Checkpoint | None:
        return named if is_adapter(named := self._checkpoint(f"{kind}_")) else None

    def _scorer(self, kind: str) -> Family:
        """Of an adapter's base model, if the settings name an adapter."""

        def open_base(location: str, revision: str | None) -> Checkpoint:
            if location == self._settings.model and revision is None:
                return self._checkpoint()  # At the student's commit, on which it was trained.
            if (key := f"base of {kind}") not in self._checkpoints:
                self._checkpoints.setdefault(key, open_checkpoint(location, revision, self._memo))
            return self._checkpoints[key]

        adapter = self._adapter(kind)
        checkpoint = base_of(adapter, open_base) if adapter else self._checkpoint(f"{kind}_")
        return scorer_family(kind, checkpoint, self.family)
