"""What a forward pass changes in its model: carried as state, shown not to matter, or refused."""
