"""`devir.check`: runs PyTorch code on the CPU, and tracks the device that each tensor would be on."""
