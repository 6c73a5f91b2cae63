site_name: pt2e_quant
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            heading_level: 2
            separate_signature: true
            show_signature_annotations: true
            show_source: false
hooks: [docs/tools/pages.py]
exclude_docs: tools/
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  links:
    anchors: warn
    unrecognized_links: warn
  nav:
    omitted_files: warn
nav:
  - index.md
  - tutorials.md
  - Manual: [quantizing.md, language-models.md, command-line.md, shipping.md, accuracy.md, training.md, torchao.md, backends.md]
  - Reference: [performance.md, support.md, x86.md, cuda.md, file-format.md, api.md]
  - Developing: [architecture.md, contributing.md]
