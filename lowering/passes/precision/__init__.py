"""The passes that store weights in fewer bits, before placement."""
