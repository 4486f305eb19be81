"""Reading a source: from files to validated conversations."""
