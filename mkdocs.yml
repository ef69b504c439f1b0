site_name: jaxpool
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
nav:
  - index.md
  - getting-started.md
  - Guides:
      - semantics.md
      - models.md
      - memory.md
      - gradients.md
      - layouts.md
      - porting.md
      - export.md
      - performance.md
      - architecture.md
  - API reference:
      - api/index.md
      - api/sliding.md
      - api/groups.md
      - api/resizing.md
      - api/gradients.md
      - api/models.md
      - api/onnx.md
      - api/nnx.md
      - api/linen.md
      - api/torch.md
      - api/torch_nn.md
      - api/flax.md
      - api/reference.md
exclude_docs: "*.py"
extra_css: [style.css]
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
            extensions: [docs/true_signatures.py]
            docstring_options:
              ignore_init_summary: true
              returns_multiple_items: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
