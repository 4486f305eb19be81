"""Which stored rows hold excluded content."""

from mm_assets.store.excluded import excluded_rows, exclusion_of, purged_row

__all__ = ["excluded_rows", "exclusion_of", "purged_row"]
