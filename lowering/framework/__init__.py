"""How passes are declared, configured and run."""
