"""The results as Markdown."""

from __future__ import annotations

import re

from harness.report import tables, targets
from harness.results import Results


def blocks(results: Results) -> dict[str, str]:
    """The text for each marked section of the docs."""
    versions = ", ".join(f"{package} {version}" for package, version in sorted(results.versions.items()))
    machine = f"{results.machine}.\n\nVersions: {versions}."
    return {"machine": machine, "targets": targets.verdicts(results), **tables.by_section(results)}


def fill(page: str, texts: dict[str, str]) -> str:
    """`page` with each text put between `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, text in texts.items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"the page has no section '{name}'; add <!-- {name} --> and <!-- /{name} -->")
        page = f"{page[: found.start(1)]}\n{text}\n{page[found.end(1) :]}"
    return page
