"""The errors and warnings: how they are counted, worded and shown."""
