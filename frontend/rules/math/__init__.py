"""Rules for arithmetic."""
