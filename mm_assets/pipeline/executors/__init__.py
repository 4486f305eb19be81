"""Where tasks run: in threads, in a process for each device, or on a Dask cluster."""
