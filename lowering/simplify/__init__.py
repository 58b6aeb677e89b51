"""The rewrites of `--simplify`."""
