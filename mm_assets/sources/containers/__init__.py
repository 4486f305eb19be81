"""File formats. Each streams records, and knows nothing of what their fields mean."""
