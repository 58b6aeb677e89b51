"""Writes the host function, and turns it into the runtime's plan."""
