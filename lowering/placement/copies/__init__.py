"""Makes, removes and narrows the copies between devices."""
