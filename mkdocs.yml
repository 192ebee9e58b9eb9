site_name: pgf_lightning
strict: true
use_directory_urls: false # So that site/ opens without a server.
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from elsewhere.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members: false # Each page lists those that are public.
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - Manual:
      - model.md
      - tables.md
      - additive.md
      - streams.md
      - likelihoods.md
      - networks.md
      - active-learning.md
      - filter.md
      - cli.md
      - checkpoints.md
      - limits.md
      - method.md
  - Measurements:
      - quality.md
      - speed.md
      - reproduction.md
  - API reference:
      - api/model.md
      - api/estimators.md
      - api/datamodules.md
      - api/likelihoods.md
      - api/callbacks.md
      - api/filter.md
