"""GEMMs on Intel's Advanced Matrix Extensions."""
