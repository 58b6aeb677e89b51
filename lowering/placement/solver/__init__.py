"""Chooses the devices of open ops, for the fewest bytes or the least time."""
