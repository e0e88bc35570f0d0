# `make docs` builds this. A warning fails the build.
site_name: jax_megamoe
strict: true
use_directory_urls: false  # So that the pages also open from a disk.
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs

markdown_extensions:
  - def_list
  - pymdownx.highlight: { use_pygments: false }  # The theme colours code.
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/griffe_extension.py]
            docstring_options: { warn_missing_types: false, returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - install.md
  - Tutorial:
      - tutorial.md
  - Guides:
      - guides/moe.md
      - guides/layers.md
      - guides/models.md
      - guides/whole_model.md
      - guides/serving.md
      - guides/training.md
      - guides/adapters.md
      - guides/pretraining.md
      - guides/reinforcement.md
      - guides/sharding.md
      - guides/placement.md
      - guides/processes.md
      - guides/ragged_dot.md
      - guides/matmul.md
      - guides/tuning.md
      - guides/deepgemm.md
      - guides/torch_npu.md
  - Reference:
      - API:
          - reference/api/index.md
          - reference/api/moe.md
          - reference/api/matmul.md
          - reference/api/quant.md
          - reference/api/devices.md
          - reference/api/nnx.md
          - reference/api/linen.md
          - reference/api/checkpoints.md
          - reference/api/tuning.md
          - reference/api/compat.md
      - reference/formats.md
      - reference/families.md
      - reference/stored_formats.md
      - reference/saved_state.md
      - reference/accuracy.md
      - reference/performance.md
      - reference/status.md
      - changelog.md
  - Internals:
      - internals/architecture.md
      - internals/cpu.md
      - internals/matmul.md
      - internals/exchange.md
      - internals/hardware.md
