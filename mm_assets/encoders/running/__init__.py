"""Keeping a device busy: leases, batches and threads."""
