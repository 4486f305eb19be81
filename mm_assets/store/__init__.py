"""Layout, formats, receipts and releases: the only code that knows where files lie."""
