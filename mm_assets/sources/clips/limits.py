"""The most that one clip may have."""

from mm_assets.errors import RowRejected

MOST_SECONDS = 24 * 3600
MOST_FRAMES = 5_000_000
MOST_PIXELS = 8192 * 8192
MOST_BYTES = 128 * 2**30


def require_within(amount: float, limit: int, unit: str) -> None:
    if amount > limit:
        raise RowRejected("video_too_large", f"it has {amount:,.0f} {unit}; the limit is {limit:,}")
