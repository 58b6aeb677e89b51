"""The code generator of each device type."""
