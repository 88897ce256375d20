# A command writes to its `out` and nowhere else, so Hydra's own folders and logs are off.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/multirun/${now:%Y-%m-%d-%H-%M-%S-%f}
