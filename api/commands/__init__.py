"""The subcommands of `devir`, one to a file: `export_c.py` would be `devir export-c`. Nothing here is public.

A file's docstring is its help. It defines `add_arguments(parser)` and `run(options)`, which raises `Error` to
fail. Every file is imported for every command, so each imports MLIR and PyTorch only when it runs. Files
whose names start with `_` hold what the subcommands share.
"""
