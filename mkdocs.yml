site_name: jaxpool
theme: readthedocs
nav:
  - index.md
  - semantics.md
  - models.md
  - gradients.md
  - layouts.md
  - porting.md
  - performance.md
  - architecture.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            show_bases: false
