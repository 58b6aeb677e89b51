"""What `Program.explain` gives: where things run, and why each copy exists."""
