"""Packs the weights of a graph, and notices when they change."""
