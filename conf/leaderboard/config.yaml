defaults: [shared, _self_]

out: runs/leaderboard  # finished results are kept here and reused; delete it after changing a model's code
page: null  # the Markdown file to write; by default leaderboard.md in out
seeds: 3
roller: null  # Roller's Ansor logs of the V100; without them that board is left out
kernels: null  # a dataset of NeuSight's and aiconfigurator's tables; without it their boards are left out
neusight: null  # the folder of NeuSight's label, data, results and summary; without it their boards are left out
timm: null  # the folder of timm's tables and their traces; likewise
only: null  # the boards to run, such as [h100,cpu]; by default all
models:  # add yours with +models.NAME._target_=package.Class, and drop one with ~models.NAME
  analytic: {kind: analytic}
  trees: {kind: trees}
  mlp: {kind: mlp}
  transformer: {kind: transformer}
  gnn: {kind: gnn}
blends: [mlp, transformer, gnn]  # on the boards of programs, these of the models are also blended with the trees
baselines: false  # also train those in the style of TenSet and TLP, on the boards that list them
ablations:  # of a board that has ablate: true
  tokens-alone: {kind: transformer, plan_features: false}
  graph-alone: {kind: gnn, plan_features: false}
boards:  # add yours with +boards.NAME.dataset=DIR
  h100:
    title: H100, tested on qwen2.5-1.5b, vit-large and vgg-16
    dataset: h100
    ablate: true
    baselines:  # each gets about the training time that the transformer has
      tenset: {kind: tenset, epochs: 6}
      tlp: {kind: tlp, epochs: 3}
  hopper:
    title: The same, after learning from the H200 and its 32 SMs too
    dataset: hopper
    scored_on: h100
    epochs: 6  # of our neural models, for about as many steps as above
  cpu-networks:
    title: Fused kernels on a Xeon, tested on EfficientNet, ResNeXt, Gemma and Phi
    dataset: cpu-networks
    epochs: 12
    models:  # besides those above
      mlp on one vector: {kind: mlp, kernelwise: false}
  cpu: {title: 'CPU, tested on darknet-53, qwen2.5-0.5b and t5-small', dataset: cpu}
  roller:
    title: Roller's Ansor logs of a V100 (Microsoft, MIT licence), in four folds
    logs: ${roller}
    device: v100
    folds: 4
    fewest_programs: 200
    epochs: 6  # of our neural models
  kernels:
    runtime: pytorch
    dataset: ${kernels}
    seed: 0
    max_kernels: 20000  # of each family, dtype and source
    general:  # the settings of models for a GPU that is left out
      trees: {trees: 150}
      mlp: {epochs: 1, width: 48, depth: 2}
      transformer: {epochs: 1, width: 48, depth: 2, layers: 1}
      gnn: {epochs: 1, width: 48, depth: 2, layers: 1}
    specific:  # and for a known GPU
      trees: {trees: 600, leaves: 127, learning_rate: 0.12}
      mlp: {epochs: 8, batch_size: 512}
      transformer: {epochs: 6, batch_size: 512, layers: 1}
      gnn: {epochs: 6, batch_size: 512, layers: 1}
    adapted: transformer  # the model that is given 100 timings of the GPU
    adaptations:  # each takes the settings of `costmodel transfer`
      finetune: {method: finetune, steps: 50, learning_rate: 0.01}
      moses: {method: moses, steps: 100, learning_rate: 0.01}
      joint: {method: joint, learning_rate: 0.01}
      finetune on chosen kernels: {method: finetune, steps: 50, learning_rate: 0.01, chosen: true}
  neusight:
    title: NeuSight's networks (MIT licence)
    networks: neusight
    dataset: ${neusight}
    kernel_models: {}  # that have seen no H100, H200 or L4; add one with +boards.neusight.kernel_models.NAME=DIR
  timm:
    title: timm's eager networks (Ross Wightman, Apache-2.0)
    networks: timm
    dataset: ${timm}
    seed: 0
