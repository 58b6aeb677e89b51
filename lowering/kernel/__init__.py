"""What the back ends share to turn a fused region into a kernel."""
