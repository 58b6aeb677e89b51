"""The `devir_host` dialect: the buffers, copies and launches of a lowered function. Internal."""
