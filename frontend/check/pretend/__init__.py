"""The parts of PyTorch that are replaced while a check runs, because they bypass torch function modes."""
