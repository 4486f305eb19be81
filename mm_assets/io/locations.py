"""From a location, as a user gives it, to the folder that it names."""

from mm_assets.io.digests import Memo
from mm_assets.io.folder import Folder
from mm_assets.io.hub import HubFolder
from mm_assets.io.listings import Listings
from mm_assets.io.local import LocalFolder, is_local
from mm_assets.io.remote import RemoteFolder


def open_folder(location: str, memo: Memo, listings: Listings | None = None) -> Folder:
    if is_local(location):
        return LocalFolder(location)
    if location.startswith("hf://"):
        return HubFolder(location, memo)
    return RemoteFolder(location, listings)
