"""TRANSITION"""

from mm_assets.store.features import READ_THREADS  # noqa: F401
