"""Real functions as vector arithmetic."""
