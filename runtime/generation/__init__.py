"""Generating tokens with a compiled model. It needs neither PyTorch nor transformers."""
