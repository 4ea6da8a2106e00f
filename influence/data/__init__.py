"""The input tables and their indexes (ids, graph, action log, attributes), and a simulator that generates them."""
