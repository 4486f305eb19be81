"""From a location, as a user gives it, to the folder that it names."""

from typing import NoReturn

from mm_assets.errors import ShardError
from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.io.hub import HubFolder
from mm_assets.io.listings import Listings
from mm_assets.io.local import LocalFolder, is_local
from mm_assets.io.remote import RemoteFolder
from mm_assets.wording import WITHHELD


class _WithheldFolder:
    location, only_file, is_remote = WITHHELD, None, True

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ShardError("An export does not say where its source, overlay or image root was.")

    sizes = entry = pictures = children = read = _refuse


def open_folder(location: str, memo: Memo, listings: Listings | None = None) -> Folder:
    if location == WITHHELD:
        return _WithheldFolder()
    if is_local(location):
        return LocalFolder(location)
    if location.startswith("hf://"):
        return HubFolder(location, memo)
    return RemoteFolder(location, listings)
