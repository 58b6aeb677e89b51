"""The passes that give each op a device, and copy its operands there."""
