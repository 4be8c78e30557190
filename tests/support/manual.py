"""Access to the manual's pages, sections and examples."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def find_page(page_name):
    """Return the path of the only file named `page_name` in docs/ or its subdirectories."""
    paths = list((REPOSITORY_ROOT / "docs").rglob(page_name))
    assert len(paths) == 1, f"expected one page named {page_name} under docs/; found {paths}"
    return paths[0]


def read_section(page_name, heading):
    """Return a page's text from `heading` to the next heading of level 2 or deeper."""
    _, *parts = re.split(r"^##+ (.*)\n", find_page(page_name).read_text(), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert heading in sections, f"{page_name} has no heading {heading!r}"
    return sections[heading]


def extract_code_blocks(page_name, language, heading=None):
    """Return the code blocks in `language` from a page, or only from the section `heading`."""
    text = read_section(page_name, heading) if heading else find_page(page_name).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
