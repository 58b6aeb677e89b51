"""The files that the commands and `devir.compile` read, apart from IR and saved programs."""
