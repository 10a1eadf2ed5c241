site_name: Bellmax
site_description: Deep reinforcement learning for discrete actions, in JAX and Flax
site_dir: build/site
use_directory_urls: false  # So that the pages also open from a folder, without a server.
exclude_docs: |
  /hooks/*.py
  __pycache__/
watch: [bellmax, examples, CONTRIBUTING.md]

hooks:
  - docs/hooks/links.py
  - docs/hooks/reference.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

theme:
  name: material
  font: false  # The site loads nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Light colours}
extra_css: [hooks/site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/reference.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "^__(call|iter|len)__$"]
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_overloads: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/environment.md
      - offline.md
      - tutorials/idea.md
  - Guide:
      - Training:
          - configuration.md
          - environments.md
          - defaults.md
          - atari.md
          - runs.md
          - watching.md
          - fine-tuning.md
          - export.md
          - from-stable-baselines3.md
      - Scaling up:
          - compiled.md
          - devices.md
          - studies.md
          - tuning.md
      - Offline:
          - ope.md
          - data.md
      - Extending:
          - library.md
          - plugins.md
          - networks.md
  - Agents:
      - Overview: agents/index.md
      - With a replay buffer:
          - agents/dqn.md
          - agents/c51.md
          - agents/rainbow.md
          - agents/qrdqn.md
          - agents/iqn.md
          - agents/fqf.md
          - agents/mellowmax.md
          - agents/mdqn.md
          - agents/miqn.md
          - agents/btr.md
          - agents/r2d2.md
          - agents/bootdqn.md
      - On-policy:
          - Shared rules: agents/rollouts.md
          - agents/pqn.md
          - agents/recurrent_ac.md
          - agents/recurrent_ppo.md
      - For logs:
          - agents/cql.md
          - agents/bcq.md
          - agents/iql.md
          - agents/bc.md
      - Additions to any agent:
          - agents/hl_gauss.md
          - agents/rnd.md
          - agents/resets.md
  - Reference:
      - Overview: reference/index.md
      - bellmax: reference/bellmax.md
      - bellmax.agents: reference/agents.md
      - bellmax.losses: reference/losses.md
      - bellmax.networks: reference/networks.md
      - bellmax.replay: reference/replay.md
      - bellmax.envs: reference/envs.md
      - bellmax.training: reference/training.md
      - bellmax.settings: reference/settings.md
  - Project:
      - benchmarks.md
      - architecture.md
      - Changelog: repository/CHANGELOG.md
      - Contributing: repository/CONTRIBUTING.md
