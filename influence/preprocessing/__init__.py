"""Inputs of the ego-network models: sampled networks, their context, embeddings and vertex features."""
