site_name: ttahooks
site_description: Keep a trained PyTorch model accurate while its inputs drift, without labels or source data.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    primary: teal

extra_css: [style.css]

nav:
  - Tutorial: index.md
  - Choosing a recipe: choosing.md
  - Recipe reference: recipes.md
  - The guard: guard.md
  - Writing a piece: pieces.md
  - How to:
      - Fit your model: how-to/models.md
      - Roll it out: how-to/rollout.md
      - Serve it: how-to/serving.md
      - Use a framework: how-to/frameworks.md
      - Combine with training: how-to/training.md
      - Use several processes: how-to/distributed.md
      - Save and resume: how-to/state.md
      - Evaluate and log: how-to/evaluate.md
  - Notebooks:
      - Classification: examples/classification.ipynb
      - Segmentation: examples/segmentation.ipynb
  - Measurements:
      - Accuracy: results.md
      - The CoTTA supplement: supplement.md
      - Speed and memory: speed.md
      - Reference data: data.md
  - API reference: api.md
  - Architecture: architecture.md

exclude_docs: |
  examples/*
  !examples/*.ipynb

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: true
      allow_errors: false
      cache: false
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: false
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
