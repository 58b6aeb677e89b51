"""What every stage needs of a graph of ATen ops: editing it, its symbolic sizes, and decompositions."""
