"""The `devir` MLIR dialect: its types, ops and builder."""
