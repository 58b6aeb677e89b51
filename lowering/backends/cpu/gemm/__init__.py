"""GEMMs on the CPU, and the convolutions that become them."""
