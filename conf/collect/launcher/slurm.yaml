# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    name: costmodel
    gpus_per_node: 1
    cpus_per_task: 8
    timeout_min: 720
    max_num_timeout: 10  # a job that runs out of time is requeued this often; a pre-empted one always is
