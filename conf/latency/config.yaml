defaults: [shared, _self_]

module: ???  # a Python file that sets MODULE to an nn.Module, and INPUTS to its example inputs
huggingface: null  # or a Hugging Face model's name, folder or config.json; no weights are fetched
task: null  # or one task, such as linear-128x768x3072
device: auto  # this host's, a GPU that `costmodel devices` lists, a YAML file, or a [list,of,them] to compare
runtime: null  # costmodel (our kernels; the default for module=) or pytorch (eager; the default for the others)
model: null  # of the kernels: a shipped model's name or a folder
dtype: null  # by default float16 on a GPU and float32 on a CPU; for a module under pytorch, its own
autocast: false  # with pytorch: mixed precision, in which dtype is the lower one
batch: null  # with huggingface: sequences or images; by default 1
tokens: null  # with huggingface: of each sequence; by default 128, or 1 after a context
context: null  # with huggingface: the earlier tokens whose keys and values are cached, to predict decoding
out: runs/latency
