"""Loaders that are expected to fail."""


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
