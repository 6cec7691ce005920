site_name: detpost
site_description: Run any ONNX object detector, and find out what changed and why
site_dir: build/site
strict: true
hooks: [scripts/docs_site.py]
watch: [README.md, detpost]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: credits.md

theme:
  name: material
  font: false  # the site requests nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/docs_site.py:Keywords]
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start here: index.md
  - Guides:
      - Get a model: guides/get-a-model.md
      - Sort camera images: guides/camera-images.md
      - Count traffic: guides/traffic.md
      - Make a model faster: guides/faster-model.md
      - Ship or port a model: guides/ship-a-model.md
      - Pre-label a data set: guides/pre-label.md
  - Set up: [install.md, cli.md, python.md, Example service: service.md]
  - Run a model: [runs.md, models.md, inspect.md, images.md, video.md, shapes.md]
  - Use the results: [viewer.md, questions.md, tracking.md, drawing.md, export.md]
  - Check the results: [eval.md, bands.md, diff.md, causes.md, quantisation.md]
  - Ship a model: [optimize.md, bundle.md, post.md]
  - Go faster: [gpu.md, providers.md, scale.md, speed.md]
  - Look up: [options.md, api.md, formats.md, limits.md, glossary.md, changelog.md]
  - Contribute: [architecture.md, contributing.md]
