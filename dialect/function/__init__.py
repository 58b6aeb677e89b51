"""What a function's attributes say: its arguments' names and sizes, its state and its writes."""
