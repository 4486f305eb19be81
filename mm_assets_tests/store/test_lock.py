"""The lock of a store in a folder."""

import errno

from mm_assets.store.files.local import LocalFiles


def test_a_holder_has_a_name_during_a_handover_and_no_wrong_one_on_a_full_disk(
    tmp_path, monkeypatch
):
    files, seen = LocalFiles(tmp_path), []

    def fill_the_disk(*_):
        seen.append(files.lock_holder())
        raise OSError(errno.ENOSPC, "No space left on device")

    with files.lock("first", 1, print):
        assert files.lock_holder() == "first"
    monkeypatch.setattr(files, "write", fill_the_disk)
    with files.lock("second", 1, print):
        assert (seen, files.lock_holder()) == (["first"], "another build")
