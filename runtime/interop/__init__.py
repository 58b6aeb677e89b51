"""Sharing tensors with other libraries and with C."""
