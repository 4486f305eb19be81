"""Every setting, and where its value comes from."""

from mm_assets.settings.fields import Settings, is_url

__all__ = ["Settings", "is_url"]
