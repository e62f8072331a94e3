"""Generate docs/api.md from the docstrings of the public names. With --check, fail if the file is out of date."""

import logging
import re
import sys
from pathlib import Path

import griffe
import griffe2md

OUTPUT_PATH = Path(__file__).with_name("api.md")
PUBLIC_MODULES = ("diffplan", "diffplan.train", "diffplan.evaluate", "diffplan.study")
# Classes that public functions return or take their keywords from.
RELATED_OBJECTS = ("diffplan.envs.rollout.Episode",)
HEADER = "# API reference\n\nGenerated from the docstrings by `make api`.\n\n"
RENDER_CONFIG: griffe2md.ConfigDict = {
    "filters": ["!^_", "!^model_config$"],
    "line_length": 110,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_object_full_path": False,
    "show_root_members_full_path": False,
    "summary": False,
}


class _RaiseOnWarning(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise SystemExit(f"invalid docstring: {record.getMessage()}")


def render_reference() -> str:
    """Return the Markdown text. Exit if a public object has no docstring, or one that contradicts its signature."""
    logging.getLogger("griffe").addHandler(_RaiseOnWarning(logging.WARNING))
    package = griffe.load("diffplan", search_paths=[OUTPUT_PATH.parents[1]], docstring_parser="google")
    objects = package.modules_collection
    paths = [f"{module}.{name}" for module in PUBLIC_MODULES for name in objects[module].exports]
    sections = []
    for path in [*paths, *RELATED_OBJECTS]:
        target = objects[path].final_target if objects[path].is_alias else objects[path]
        if not target.docstring:
            raise SystemExit(f"{path} has no docstring")
        _, body = griffe2md.render_object_docs(target, RENDER_CONFIG).strip().split("\n", 1)
        sections.append(f"## `{path}`\n{body}")
    text = re.sub(r"\[([^\[\]]+)\]\(#[^)]*\)", r"\1", "\n\n".join(sections))  # links to objects outside this page
    text = re.sub(r"\s*\n\s*\n", "\n\n", text)
    text = re.sub(r"### `(\w+)`\n\n```python\n(\1(?!\().*)\n```\n\n", r"**`\2`**: ", text)  # attributes
    return f"{HEADER}{text}\n"


if __name__ == "__main__":
    reference = render_reference()
    if "--check" not in sys.argv:
        OUTPUT_PATH.write_text(reference, encoding="utf-8")
    elif OUTPUT_PATH.read_text(encoding="utf-8") != reference:
        raise SystemExit(f"{OUTPUT_PATH} is out of date; run make api")
