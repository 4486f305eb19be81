"""One self-contained HTML page that shows what a model would be trained on."""

from mm_assets.report.choice import Choice
from mm_assets.report.page import Report, write_report

__all__ = ["Choice", "Report", "write_report"]
