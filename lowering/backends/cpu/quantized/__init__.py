"""GEMMs over quantized weights."""
