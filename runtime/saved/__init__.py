"""The `.devir` file."""
