"""A Griffe extension that shows the `Example:` section of a docstring as code. Markdown would take it for prose."""

import re

import griffe

EXAMPLE = re.compile(r"^Example:\n((?:    .*\n?|\n)+)", re.MULTILINE)


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(_fenced, obj.docstring.value)


def _fenced(example):
    return f"Example:\n    ```python\n{example[1].rstrip()}\n    ```\n\n"
