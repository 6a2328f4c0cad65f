"""MkDocs hooks that let the pages be written for GitHub, and still build as a site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
LINKED_FILE = re.compile(r"\]\(\.\./\.\./([\w/]+\.(?:py|c))\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds a page under `repository/` for the changelog, and for each source file that a page links to."""
    sources = {name for page in files.documentation_pages() for name in LINKED_FILE.findall(page.content_string)}
    for name in sorted(sources):
        code = (ROOT / name).read_text(encoding="utf-8")
        page = f"---\nsearch:\n  exclude: true\n---\n# {name}\n\n```{Path(name).suffix[1:]}\n{code}```\n"
        files.append(File.generated(config, f"repository/{name}.md", content=page))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](../")
    files.append(File.generated(config, "repository/CHANGELOG.md", content=changelog))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    markdown = LINKED_FILE.sub(r"](../repository/\1.md)", markdown)
    markdown = markdown.replace("../CHANGELOG.md", "repository/CHANGELOG.md")
    # GitHub needs a bar escaped in a table's code, where MkDocs would show the backslash.
    return re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.MULTILINE)
