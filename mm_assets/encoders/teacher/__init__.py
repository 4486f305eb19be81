"""Whole models whose scores for the student's rows are stored: a teacher, and DPO's reference."""
