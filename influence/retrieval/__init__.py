"""Candidate pairs of user and item, and the search for the top-k among them."""
