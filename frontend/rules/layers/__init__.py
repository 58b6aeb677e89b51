"""Rules for the layers of neural networks."""
