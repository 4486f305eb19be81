"""Sensors and schedules, and what they decide."""
