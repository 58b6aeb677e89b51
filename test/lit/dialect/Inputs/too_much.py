"""Prints IR that passes each of the reader's limits. Unchecked, each case crashes or stalls MLIR."""

MANY = 100_000


def attribute(value):
    return f"module attributes {{test.value = {value}}} {{}}"


def aliases(count, uses):
    return "#a0 = 1 " + " ".join(f"#a{n + 1} = [{', '.join([f'#a{n}'] * uses)}]" for n in range(count))


CASES = [
    ("nest more than 256 deep", "module {" * MANY),
    ("nest more than 256 deep", attribute("[" * MANY)),
    ("nest more than 256 deep", attribute("tuple<" * MANY)),
    ("nest more than 256 deep", aliases(MANY, 1) + attribute(f"#a{MANY}")),
    ("an alias expands to over 16777216 characters", aliases(60, 2) + attribute("#a60")),
    ("an expression has more than 1000 operators", attribute(f"affine_map<(i) -> ({'- ' * MANY}i)>")),
    ("a type has more than 64 dimensions", attribute(f"tensor<{'1x' * MANY}f32>")),
    ("a number has more than 1000 digits", attribute("9" * MANY)),
]

print("\n// -----\n".join(f"// expected-error@+1 {{{{{message}}}}}\n{text}" for message, text in CASES))
