"""Rules for ops that make, pick and move elements."""
