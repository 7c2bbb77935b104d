site_name: gems
site_description: Run unmodified PyTorch programs on each accelerator vendor's own Triton kernels

# There is no `nav`, so every page in docs/ is listed.
theme:
  name: readthedocs
  highlightjs: false

plugins:
  - search
  # It reads the source without importing it, for plugin-reference.md.
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            members_order: source
            filters: ["!^_"]
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true

validation:
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn
