"""TRANSITION"""

from mm_assets.pipeline.executors.scheduling import Job  # noqa: F401
