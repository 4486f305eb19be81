"""The files of an export, which nothing changes, so that a signature of its folder holds."""

from typing import Any, NoReturn

from mm_assets.errors import StoreError
from mm_assets.store.files.local import LocalFiles
from mm_assets.store.files.memo import MEMO, StoreMemo
from mm_assets.store.files.remote import RemoteFiles, folder_for


class ReadOnly(StoreError):
    """The store is an export."""


class ExportedFiles:
    """This machine's scratch files for it lie in the user's cache folder."""

    def __init__(self, files: LocalFiles | RemoteFiles, location: str) -> None:
        self._location = location
        if isinstance(files, LocalFiles):
            self.local_folder = folder_for(str(files.local_folder))
            files.memo = StoreMemo(self.local_folder / MEMO)
        else:
            self.local_folder = files.local_folder
            files.stop_writing()
        self.memo, self.surveying = files.memo, files.surveying
        self.read, self.list, self.walk = files.read, files.list, files.walk
        self.digest, self.holds, self.fetch = files.digest, files.holds, files.fetch

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ReadOnly(
            f"{self._location} is an export, which is never changed. Do this in the store that it "
            "came from, and export again."
        )

    write = swap = adopt = touch = delete = lock = _refuse

    def lock_holder(self) -> None:
        return None
