"""What an op, a rewrite pattern, a pass or an import rule outside devir needs."""
