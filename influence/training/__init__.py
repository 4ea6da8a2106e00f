"""Training jobs: their stages, the network trainer and checkpoints."""
