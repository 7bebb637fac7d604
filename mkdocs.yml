site_name: tallylm
site_description: Language models that fit on a CPU in seconds.
site_dir: build/site
use_directory_urls: false  # the built site also opens straight from disk
exclude_docs: "*.py"

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Cleaning a crawl: cleaning.md
      - Coming from KenLM: kenlm.md
      - Coming from fastText: fasttext.md
  - Using a model:
      - Text and tokens: text.md
      - Evaluating: evaluating.md
      - Scoring and filtering: filtering.md
      - Classifying and selecting: classifying.md
      - Generating: generating.md
      - Serving: serving.md
      - Explaining and comparing: explaining.md
      - Python: python.md
      - A model in a program: programs.md
      - Large corpora and clusters: scale.md
      - Buckets and the web: urls.md
      - Deploying: deploying.md
      - Speech recognition: speech.md
  - Models:
      - Count models: models.md
      - How ram works: ram.md
      - Teaching a task from a file: teaching.md
      - The RAM Transformer: ram-transformer.md
      - The RAM Transformer on text: ram-transformer-text.md
      - Wiring search: search.md
      - Transformers: transformers.md
      - Mixing: mixing.md
  - Research:
      - The regulators: regulators.md
      - Models on a server: remote.md
      - Tasks: tasks.md
      - Weightless networks: ramnet.md
  - Extending:
      - Adding a model kind: extending.md
      - Adding an input format: formats.md
  - Reference:
      - Commands: reference/commands.md
      - Python API: reference/api.md
      - The model file: model-file.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Credits: credits.md

validation:
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/reference/signatures.py]
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
