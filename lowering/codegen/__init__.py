"""What the back ends share to turn a fusion into a kernel."""
