"""From a PyTorch model to a flat graph of ATen ops."""
