"""How an op is declared, and how that reaches MLIR."""
