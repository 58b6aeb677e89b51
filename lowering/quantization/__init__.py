"""What `quantize=` asks for, and the rounding of weights."""
