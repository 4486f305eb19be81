"""Shows what a model would be trained on: in one HTML file, in a browser, and as a card."""

from mm_assets.report.choice import Choice
from mm_assets.report.page import Report, write_report

__all__ = ["Choice", "Report", "write_report"]
