"""The passes that write the host function, and plan its memory and its streams."""
