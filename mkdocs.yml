site_name: trainsdc
site_description: What a silent hardware error does to an LLM training run, and what stops it
use_directory_urls: false  # So that the site also opens from disk.

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # It reads the installed package, because the source folders have other names than `trainsdc`.
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Sweeps: how-to/sweeps.md
      - From Python: how-to/python.md
      - Screening: how-to/screen.md
      - GPUs: how-to/gpu.md
      - Training large models faster: how-to/tuned.md
      - Your model: how-to/vulnerability.md
      - Slurm: how-to/slurm.md
      - Several processes: how-to/processes.md
      - Plug-ins: how-to/plugins.md
      - Protecting your training: how-to/checker.md
      - Stacks and architectures: how-to/stacks.md
      - Incidents: how-to/incidents.md
      - Guard: how-to/guard.md
      - Recovery: how-to/recovery.md
      - Probes: how-to/probes.md
      - Planning: how-to/plan.md
      - Failure logs: how-to/failure-logs.md
  - Reference:
      - Glossary: reference/glossary.md
      - Method: reference/method.md
      - Tests of the claims: reference/claims.md
      - Configuration: reference/configuration.md
      - Faults: reference/faults.md
      - Models: reference/models.md
      - Data: reference/data.md
      - Store: reference/store.md
      - Protections: reference/protections.md
      - Rivals: reference/rivals.md
      - Sentinel: reference/sentinel.md
      - Checker: reference/checker.md
      - Probe flags and results: reference/probes.md
      - Probe bounds: reference/probe-bounds.md
      - Planner: reference/plan.md
      - Python API: reference/api.md
  - Findings:
      - Reproduction: findings/reproduction.md
      - The paper's protections: findings/protections.md
      - Defences: findings/defences.md
      - The checker: findings/checker.md
      - Screening: findings/screening.md
      - Muon, experts and fp8: findings/training.md
      - Recovery: findings/recovery.md
      - Performance: findings/performance.md
  - Changing the code:
      - Architecture: architecture.md
