"""Sphinx's settings. `make docs` runs it on the repository's root, starting from the README."""

import re

from sphinx.application import Sphinx

project = "torchqrnn_cpp"
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "tests/*/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

# Links to headings then work as they do on GitHub.
myst_heading_anchors = 3
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_custom_sections = ["Shape"]
napoleon_use_ivar = True


def add_table_of_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """The README's table of pages is the sidebar too, so that the pages need no Sphinx markup."""
    if page == root_doc:
        pages = re.findall(r"^\| \[[^]]+\]\((\S+)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```"])
    elif page.startswith("tests/"):
        source[0] = "---\norphan: true\n---\n" + source[0]


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_table_of_contents)
