defaults: [shared, _self_, {model: transformer}]

dataset: ???  # a folder, a shipped dataset (h100, h200, h200-32sm, hopper, cpu, cpu-networks), or a [list,of,them]
out: ???  # the model's folder; after an interruption the same command resumes from the checkpoint there
# model: transformer, or analytic, trees, mlp, gnn, blend, tenset or tlp. Settings go as model.epochs=10; see --cfg job
# +model._target_=package.Class trains your own torch.nn.Module, or your own subclass of costmodel.CostModel
test: auto  # networks, tasks or devices to keep out, or none; auto takes the usual test networks or a fifth of the tasks
cache: null  # cold, warm or unknown, if the dataset has several
max_rows: 1000000  # a larger dataset is sampled, which bounds memory
seed: 0
tensorboard: false  # also write the curves for TensorBoard, which needs the tensorboard extra
runtime: costmodel  # or pytorch, to train the model of library kernels; test= then names GPUs to keep out
general: {kind: transformer, epochs: 1, width: 48, depth: 2, layers: 1}  # pytorch: the model for GPUs without timings
max_kernels: 10000  # pytorch: of each family, dtype and source
device: null  # pytorch: the YAML file of a GPU in the dataset that the catalogue lacks
