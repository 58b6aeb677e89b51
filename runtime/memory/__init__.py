"""Memory on a device: allocators, storage, and arithmetic on strides."""
