"""One pass to a file; every file here is registered on import."""
