"""A checkpoint as transformers saves it: its JSON files, its chat template and its tensors."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from mm_assets.checkpoints.files import CheckpointFiles, CheckpointFolder
from mm_assets.checkpoints.weights import FLOAT_TYPES, StoredTensor, read_header, refuse_lfs_pointer
from mm_assets.errors import ModelError, SettingsError
from mm_assets.io.digests import Memo
from mm_assets.libraries import require_library
from mm_assets.wording import WITHHELD

_INDEX = "model.safetensors.index.json"
_TEMPLATE_FILES = (
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer_config.json",
)
_SINGLE = "model.safetensors"
_MEMO_VERSION = 3
"""Raise it when anything that is remembered would come out differently."""


def local_folder(location: str) -> CheckpointFolder | None:
    path = Path(location).expanduser()
    return CheckpointFolder(path) if path.is_dir() else None


def open_checkpoint(location: str, revision: str | None, memo: Memo) -> "Checkpoint":
    """A folder if there is one by that name, and otherwise a Hub id."""
    if location == WITHHELD:
        raise ModelError("An export does not say where a model's folder was.")
    if folder := local_folder(location):
        if revision not in (None, folder.revision):
            raise SettingsError(
                f"The revision {revision} was given for {location}, which is a folder. Leave the "
                "revision out, or give a Hub id."
            )
        return Checkpoint(folder, memo)
    if location.startswith((".", "/", "~")) or location.count("/") > 1 or Path(location).exists():
        raise ModelError(
            f"{location} is not a folder. Give the folder that holds config.json, or a Hub id."
        )
    require_library("huggingface-hub", "2.8", f"Reading {location} from the Hub")
    from mm_assets.checkpoints.hub import HubRepository

    return Checkpoint(HubRepository(location, revision, memo), memo)


class Checkpoint:
    def __init__(self, files: CheckpointFiles, memo: Memo) -> None:
        self.files, self._memo = files, memo

    def __str__(self) -> str:
        return self.files.location

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A changed file is the error, whatever else it has caused."""
        try:
            yield
        finally:
            self.files.require_unchanged()

    def remember(self, what: Any, compute: Callable[[], Any]) -> Any:
        """A JSON fact, which other processes get too for as long as the files last."""
        return self._memo.remember(self._key(what), self.unchanged()(compute))

    def remembers(self, what: Any) -> bool:
        return self._memo.get(self._key(what)) is not None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    @cached_property
    def stop_ids(self) -> list[int]:
        """Of the tokens at which `generate` stops."""
        ids = self.optional_json("generation_config.json").get("eos_token_id")
        ids = self.language_setting("eos_token_id") if ids is None else ids
        return [id_ for id_ in (ids if isinstance(ids, list) else [ids]) if type(id_) is int]

    def language_setting(self, name: str) -> Any:
        """From the language model's part of config.json, or else from its root."""
        own = (self.config.get("text_config") or {}).get(name)
        return self.config.get(name) if own is None else own

    def text(self, name: str) -> str:
        path = self._required(name)
        try:
            data = path.read_bytes()
            refuse_lfs_pointer(path, data)
            return data.decode()
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"{path} cannot be read ({error}). Download it again.") from error

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.text(name))
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise ModelError(f"{self}/{name} is truncated, or not JSON. Download it again.")
        return value

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.json(name) if self.files.has(name) else {}

    def chat_template(self) -> str:
        """Looked for in the order that a transformers processor follows."""
        for name in _TEMPLATE_FILES:
            if name.endswith(".jinja"):
                if self.files.has(name):
                    return self.text(name)
            elif isinstance(template := self.optional_json(name).get("chat_template"), str):
                return template
        raise ModelError(f"{self} has no chat template. Add a chat_template.jinja to its folder.")

    def weight_files(
        self, subfolder: str = "", wanted: Callable[[str], bool] = lambda _: True
    ) -> list[str]:
        """The files that hold the tensors whose names are `wanted`. It fetches none of them."""
        if (index := self._index(subfolder)) is None:
            return [_join(subfolder, _SINGLE)]
        return sorted({file for name, file in index.items() if wanted(name)})

    def tensors(self, files: Iterable[str]) -> dict[str, StoredTensor]:
        return {
            name: tensor
            for file in files
            for name, tensor in read_header(self._required(file)).items()
        }

    def checked_tensors(
        self, subfolder: str, prefix: str, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, StoredTensor]:
        """The tensors in `shapes`, under their names without `prefix`."""
        wanted = {prefix + name: shape for name, shape in shapes.items()}
        index = self._index(subfolder)
        if index is not None:
            # Known before a download of gigabytes.
            self._require_tensors(wanted, index)
        found = self.tensors(self.weight_files(subfolder, wanted.__contains__))
        self._require_tensors(wanted, found)
        for name, shape in wanted.items():
            tensor = found[name]
            if tensor.shape != shape:
                raise ModelError(
                    f"{name} in {tensor.path} has shape {tensor.shape}, and config.json calls for "
                    f"{shape}. Use the config that was saved with these weights."
                )
            if tensor.dtype not in FLOAT_TYPES:
                raise ModelError(
                    f"{name} in {tensor.path} is stored as {tensor.dtype}. Use a checkpoint whose "
                    "vision tower is bfloat16, float16 or float32."
                )
        return {name: found[prefix + name] for name in shapes}

    def rows_of(self, name: str) -> int | None:
        """A tensor's first dimension, from a header alone. None if the checkpoint lacks it."""
        for file in filter(self.files.has, self.weight_files("", lambda other: other == name)):
            if shape := self.files.tensor_shapes(file).get(name):
                return shape[0]
        return None

    def _key(self, what: Any) -> list[Any]:
        return ["checkpoint", _MEMO_VERSION, self.files.state(), what]

    def _index(self, subfolder: str) -> dict[str, str] | None:
        name = _join(subfolder, _INDEX)
        # transformers, too, prefers a single file to an index left beside it.
        if self.files.has(_join(subfolder, _SINGLE)) or not self.files.has(name):
            return None
        index = self.json(name).get("weight_map")
        if not isinstance(index, dict):
            raise ModelError(f"{self}/{name} has no weight_map. Download it again.")
        return {tensor: _join(subfolder, str(file)) for tensor, file in index.items()}

    def _require_tensors(self, wanted: Iterable[str], present: Mapping[str, Any]) -> None:
        if missing := [name for name in wanted if name not in present]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise ModelError(
                f"{self} lacks weights of its vision tower: {', '.join(missing[:3])}{more}. "
                "Use a complete checkpoint."
            )

    def _required(self, name: str) -> Path:
        if not self.files.has(name):
            raise ModelError(
                f"{self} has no {name}. Give a complete checkpoint as transformers saves it, with "
                "its weights as safetensors."
            )
        return self.files.path(name)


def _join(subfolder: str, name: str) -> str:
    return f"{subfolder}/{name}" if subfolder else name
