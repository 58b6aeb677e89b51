"""PyTorch to the dialect. The only package that imports PyTorch. Internal."""
