"""One pass to a file, in a folder for each phase. Every file here is registered on import."""
