import shutil

import pytest

from mm_assets_tests.kit.chats import Chats, said


@pytest.fixture(scope="session")
def new_chats(tmp_path_factory):
    """Makes `Chats` whose store holds only the model's proof, the slowest step of a first build."""
    first = Chats(tmp_path_factory.mktemp("proven"))
    first.write("a.json", [said("<image>A?", "B.", images=["0.png"])]).build()

    def make(folder):
        chats = Chats(folder)
        shutil.copytree(first.store / "receipts/proof", chats.store / "receipts/proof")
        for name in ("store.json", "draft.json"):
            shutil.copy(first.store / name, chats.store / name)
        return chats

    return make
