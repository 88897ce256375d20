"""MkDocs hooks that lay the site out as the repository is, and list the public names in the API reference."""

from pathlib import Path

from mkdocs.structure.files import File, Files

import costmodel

# The pages, and the files that they may link to. Each keeps its path, so one link works on the site and in a clone.
PUBLISHED = (
    "README.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "docs/*.png",
    "docs/*.svg",
    "datasets/**/*.md",
    "benchmarks/*.py",
    "collectors/**/*.py",
    "costmodel/**/*.py",
    "examples/*.py",
    "tests/*.py",
)
PUBLIC_NAMES_MARKER = "<!-- costmodel.__all__ -->"


def on_files(files, config):
    root = Path(config.config_file_path).parent
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(root) for pattern in PUBLISHED for path in sorted(root.glob(pattern))]
    published = [File(str(path), str(root), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*theme_files, *published])


def on_page_markdown(markdown, **_):
    names = sorted(costmodel.__all__, key=str.lower)
    return markdown.replace(PUBLIC_NAMES_MARKER, "\n\n".join(f"::: costmodel.{name}" for name in names))
