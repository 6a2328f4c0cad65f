site_name: cubepy
site_description: GPU kernels as Python functions, with tensors, autodiff and neural networks on top
site_dir: build/site
strict: true
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

not_in_nav: /repository/

nav:
  - Home: index.md
  - Start:
      - Tutorial: start/tutorial.md
      - start/walkthrough.md
      - start/pytorch.md
      - start/devices.md
      - start/faults.md
  - Kernels:
      - kernels/language.md
      - kernels/vectors.md
      - kernels/tiles.md
      - kernels/differentiation.md
      - kernels/math.md
      - kernels/departures.md
      - Glossary: kernels/glossary.md
      - kernels/tuning.md
      - kernels/interop.md
  - Tensors:
      - tensors/tensors.md
      - tensors/ops.md
      - tensors/elementwise.md
      - tensors/gradients.md
      - tensors/jit.md
      - tensors/sizes.md
  - Training:
      - training/nn.md
      - training/layers.md
      - training/sequences.md
      - training/training.md
      - training/records.md
  - Deployment:
      - deployment/language-models.md
      - deployment/torch.md
      - deployment/in-pytorch.md
      - deployment/onnx.md
      - deployment/export.md
      - deployment/packed-weights.md
      - deployment/players.md
      - deployment/chat.md
      - deployment/serving.md
  - Reference:
      - reference/api.md
      - reference/support.md
      - reference/metal.md
      - reference/benchmarks.md
      - reference/bundle-format.md
      - repository/CHANGELOG.md
  - Internals:
      - internals/architecture.md
      - internals/extending.md
      - internals/kernel-library.md
      - internals/decisions.md
      - internals/testing.md
      - internals/metal-rig.md
