defaults: [shared, _self_, {launcher: null}]

task: null  # such as linear-128x768x3072 or conv2d-b1-56x56x64-o64-f3s1, or a [list,of,them]
expression: null  # such as 'Y[i,j] = relu(X[i,j] + b[j])'
shapes: null  # with expression: such as '{X:[8,64],b:[64]}'
frozen: null  # with expression: the inputs that stay the same from call to call
network: null  # such as bert-base or resnet-50, or a list
batch: null  # with network: its tokens or images, or a list of them
module: null  # a Python file that sets MODULE to an nn.Module, and INPUTS to its example inputs
tasks: null  # a CSV file with a column of task names
kernel: null  # a Python file that sets TASKS to tasks of your own kernels
dtype: null  # float16, bfloat16 or float32; by default float16 on a GPU and float32 on a CPU
runtime: costmodel  # or pytorch, to time PyTorch's own kernels: those of the tasks, or else `programs` standard ones
out: ???  # the dataset's folder
programs: 256  # for each task, or all
sampling: uniform  # uniform, exhaustive or model
model: transformer  # leads sampling=model: a shipped model's name, or a folder
seed: 0
repeats: 1  # passes over all programs, each giving a row; several steady a noisy machine
device: auto  # every GPU, else the CPU; or cpu, cpu:THREADS, cuda:N, cuda:N/32sm, or a list
cache: cold  # cold empties L2 before each replay; warm does not
build_limit_s: 60  # for compiling one program
run_limit_s: 10  # for one launch
shards: 1  # this job takes the tasks whose position, modulo shards, is shard
shard: 0
# launcher: with --multirun, slurm or local runs each shard as a job of its own
