"""Loaders that are expected to fail, and a collator that a fresh process can import."""

import sys

from torch.utils.data import get_worker_info

import mm_assets


def with_imports(items):
    """A batch, and the heavy libraries of a worker that has used every public name and pictures."""
    for name in mm_assets.__all__:
        getattr(mm_assets, name)
    get_worker_info().dataset.images(items[0])
    return mm_assets.collate(items, 0), {"torch", "dagster", "transformers"} & set(sys.modules)


def drained(loader):
    """Its batches, or its first error. Workers that an error leaves running take 5 s to stop."""
    batches, errors, steps = [], [], iter(loader)
    while True:
        try:
            batches.append(next(steps))
        except StopIteration:
            break
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return batches
