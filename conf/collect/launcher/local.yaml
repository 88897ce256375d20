# @package _global_
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 720
