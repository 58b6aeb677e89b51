"""The routines of NVIDIA's libraries that programs call, each with its binding and its emulation."""
