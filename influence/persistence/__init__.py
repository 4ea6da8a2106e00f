"""Storage of runs and prepared datasets, and migration of their earlier formats."""
