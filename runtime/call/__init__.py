"""From the Python values of a call to a plan's arguments, and from its results back."""
