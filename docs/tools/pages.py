"""Hooks of MkDocs that bring files from outside docs/ into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
# A link, and not an include inside a block of code: formatters leave it alone, and it works in the repository too.
LINK_TO_CODE = re.compile(r"^\[.+\]\(\.\./(tutorials/.+)\)$", re.MULTILINE)


def on_files(files, config):
    """Show the README and CONTRIBUTING.md as pages."""
    for source, page in {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CONTRIBUTING.md", "](contributing.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    """Replace a line that is only a link into tutorials/ by that file's code."""

    def code(link):
        path = ROOT / link[1]
        return f'```{path.suffix[1:]} title="{link[1]}"\n{path.read_text(encoding="utf-8")}```'

    return LINK_TO_CODE.sub(code, markdown)
