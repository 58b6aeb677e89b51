"""What the tests share: programs, values, comparisons and fakes."""
