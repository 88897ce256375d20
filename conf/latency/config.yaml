defaults: [shared, _self_]

module: ???  # a Python file that sets MODULE to an nn.Module, and INPUTS to its example inputs
device: auto  # this host's, or one that a model was trained on, such as h100
model: null  # a shipped model's name or a folder; by default the adapted or the shipped transformer
dtype: null  # by default float16 on a GPU and float32 on a CPU
out: runs/latency
