"""What the runtime asks of CUDA, and how a real GPU answers."""
