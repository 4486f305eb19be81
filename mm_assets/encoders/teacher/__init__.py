"""A second model, whose next-token distributions on the student's rows are stored."""
