"""The passes that leave flat functions, with their demands on sizes as explicit checks."""
