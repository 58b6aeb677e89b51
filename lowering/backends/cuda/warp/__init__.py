"""What the lanes of a warp do together, and how tensor cores lay matrices out among them."""
