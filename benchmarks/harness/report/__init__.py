"""The results as Markdown."""

from __future__ import annotations

import re

from harness.report import tables, targets
from harness.results import Results


def blocks(results: Results) -> dict[str, str]:
    """The text for each section that was measured. Each names its machine, so a page can have several."""
    versions = ", ".join(f"{package} {version}" for package, version in sorted(results.versions.items()))
    return {"versions": f"Versions: {versions}."} | {
        section: f"Measured on {results.machine}.\n\n"
        f"{tables.section_table(results, section)}\n\n{targets.verdicts(results, section)}"
        for section in results.sections
    }


def fill(page: str, texts: dict[str, str]) -> str:
    """`page` with each text put between `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, text in texts.items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)
        if not found:
            raise ValueError(f"the page has no section '{name}'; add <!-- {name} --> and <!-- /{name} -->")
        page = f"{page[: found.start(1)]}\n{text}\n{page[found.end(1) :]}"
    return page
