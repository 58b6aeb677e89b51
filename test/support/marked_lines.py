"""Programs for `devir.check` whose comments say what it must find on each line, such as `# error`."""

import functools
import inspect
import re

import devir


def marked(lines, first, kinds):
    found = ((re.search(r"# ([a-z -]+)$", line), number) for number, line in enumerate(lines, first))
    return {(kind, number) for match, number in found if match for kind in match[1].split() if kind in kinds}


def assert_as_marked(report, source, kinds=("error",)):
    found = {(each.kind, each.line) for each in report.errors + report.warnings if each.kind in kinds}
    assert found == marked(*inspect.getsourcelines(source), kinds), report


def checked(*kinds):
    """Runs a test under `devir.checking`. Errors, and warnings of these kinds, must be as marked."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            with devir.checking() as report:
                test(*args, **kwargs)
            assert_as_marked(report, test, ("error", *kinds))

        return run

    return decorate
