"""Benchmarks against other libraries, and the scripts that produce the accuracy tables in the docs."""
