# Build with `mkdocs build --strict`, after `pip install ".[docs]"`.
site_name: commrl
site_description: Multi-agent reinforcement learning with learned communication, on TorchRL
use_directory_urls: false # so that the site also opens from a folder
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [core, components, envs, pipelines, recipes]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would be fetched from outside
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark pages }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light pages }
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Walk-throughs:
      - The first ten minutes: tutorials/first-steps.md
      - A new method: tutorials/new-method.md
      - Your own robots: tutorials/own-robots.md
  - Using commrl:
      - Runs: runs.md
      - recipe.md
      - methods.md
      - immac.md
      - gin.md
      - tasks.md
      - combat.md
      - channel.md
      - liars.md
      - messages.md
      - studies.md
      - deployment.md
  - Extending it:
      - own-methods.md
      - own-parts.md
      - own-tasks.md
      - architecture.md
  - Measurements:
      - results.md
      - performance.md
  - Reference:
      - settings.md
      - glossary.md
      - references.md
  - Python API:
      - api/commands.md
      - api/policy.md
      - api/components.md
      - api/keys.md
      - api/learning.md
      - api/envs.md
      - api/agent.md
