"""Writes IR as array code."""
