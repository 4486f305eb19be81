"""Questions about what a store holds: audit, trace, diff, report and garbage collection."""
