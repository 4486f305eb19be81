"""Layouts. Each turns a record into a conversation."""
