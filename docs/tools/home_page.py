"""A hook of MkDocs that shows the README and CONTRIBUTING.md as pages of the site."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    for source, page in {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CONTRIBUTING.md", "](contributing.md")
        files.append(File.generated(config, page, content=text))
    return files
