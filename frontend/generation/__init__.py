"""Turns a Hugging Face model into the entries of a generator. Only this package imports transformers."""
