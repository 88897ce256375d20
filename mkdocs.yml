# `make docs` builds the site. Any warning, such as that of a broken link or anchor, fails the build.
site_name: costmodel
site_dir: build/site
strict: true
hooks: [docs/site/hooks.py]

validation:
  nav: {omitted_files: warn, absolute_links: warn}
  links: {absolute_links: warn, anchors: warn, unrecognized_links: warn}

not_in_nav: |
  /datasets/

theme:
  name: material
  font: false  # the theme would fetch its fonts from another host
  features: [navigation.sections, navigation.footer, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstring_examples.py]
            filters: ["!^_", "!^widened$"]  # only the trainer calls the latter
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            preload_modules: [collectors]  # where some public errors are defined
            show_root_heading: true
            show_source: false

# Paths start at the repository's root, as docs/site/hooks.py arranges.
nav:
  - Overview: README.md
  - docs/installing.md
  - Tutorials:
      - docs/tutorial-tuning.md
      - docs/tutorial-own-model.md
      - docs/tutorial-network.md
  - Kernels:
      - docs/tuning.md
      - docs/expressions.md
      - docs/search.md
      - docs/kernels.md
      - docs/custom-kernels.md
      - docs/variants.md
      - docs/plugins.md
  - Networks:
      - docs/networks.md
      - docs/serving.md
      - docs/latency.md
      - docs/library-kernels.md
  - Data:
      - docs/collecting.md
      - docs/measuring.md
      - docs/datasets.md
      - docs/importing.md
  - Models:
      - docs/models.md
      - docs/research.md
      - docs/transfer.md
  - Results:
      - docs/benchmarks.md
      - docs/leaderboard.md
      - docs/gpu-report.md
  - Reference:
      - docs/commands.md
      - docs/api.md
      - docs/glossary.md
      - docs/architecture.md
      - CONTRIBUTING.md
