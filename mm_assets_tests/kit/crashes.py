"""Builds in real processes that die, or run out of disk, at a chosen write."""

import errno
import itertools
import multiprocessing
import os
import signal

from mm_assets.cli.commands.export import export
from mm_assets.errors import StoreError
from mm_assets.io.disk import explained_disk_errors
from mm_assets.lineage.takedown.purge import purge

DISK_FULL = 28

# Forked from a server that has done the imports, a process starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "mm_assets_tests.kit.project", "mm_assets.encoders.uniar.encoder"]
)


def build_with_fault(project, fault, at, work="build", **settings):
    """The process's exit status. It is 0 if the build made fewer than `at` flushes."""
    process = _context.Process(target=_build, args=(project, fault, at, work, settings))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def _build(project, fault, at, work, settings):
    # The store flushes just before and just after each file appears under its name.
    fsync, counter = os.fsync, itertools.count(1)

    def faulty(descriptor):
        if next(counter) >= at:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    os.fsync = faulty
    if work == "purge":  # A deletion is flushed by nothing, and is as likely a place to die.
        unlink = os.unlink

        def faulty_unlink(path, **options):
            if "/scratch/" not in str(path) and next(counter) >= at:
                os.kill(os.getpid(), signal.SIGKILL)
            unlink(path, **options)

        os.unlink = faulty_unlink
    try:
        with explained_disk_errors(str(project.store)):
            if work == "purge":
                purge(str(project.store), apply=True)
            elif work == "export":
                export(str(settings["destination"]), str(project.store))
            else:
                project.build(**settings)
    except StoreError as error:
        raise SystemExit(DISK_FULL if "No space left" in str(error) else 1) from None
