"""Loaders that are expected to fail."""

from mm_assets import MMAssetsError


def drained(loader):
    """Its batches, or its first error. Workers that an error leaves running take 5 s to stop."""
    batches, errors, steps = [], [], iter(loader)
    while True:
        try:
            batches.append(next(steps))
        except MMAssetsError as error:
            errors.append(error)
        except StopIteration:
            break
    if errors:
        raise errors[0]
    return batches
