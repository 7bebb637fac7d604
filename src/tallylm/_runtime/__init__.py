"""Where work runs: the memory budget, scratch arrays, threads and Dask."""
