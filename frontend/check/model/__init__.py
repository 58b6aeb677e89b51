"""Checks one call of a model, and leaves the model as it was."""
