"""How numba compiles, dispatches and caches the functions that `influence.kernels` decorates."""
