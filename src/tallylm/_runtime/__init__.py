"""Where work runs: the memory budget, scratch arrays, threads, Dask and PyTorch devices."""
