defaults: [shared, _self_]

task: null  # such as linear-128x768x3072 or conv2d-b1-56x56x64-o64-f3s1, or a [list,of,them]
network: null  # such as bert-base or resnet-50, or a list
batch: null  # with network: its tokens or images, or a list of them
tasks: null  # a CSV file with a column of task names
kernel: null  # a Python file that sets TASKS to tasks of your own kernels
dtype: null  # float16 or float32; by default float16 on a GPU and float32 on a CPU
trials: 32  # programs to measure for each task; 0 takes the model's first pick
out: runs/tuning
search: guided  # guided or random
model: null  # a shipped model's name or a folder; by default the shipped transformer, where it knows the kernels
device: auto  # the first GPU, else the CPU; cpu, cpu:THREADS, cuda:N; or a recorded device to replay, such as h100
dataset: null  # where a recorded device's records are, if they are not shipped
seed: 0
reuse: true  # answer from a kept search, or continue it
cache: cold  # cold empties L2 before each replay; warm does not
build_limit_s: 60  # for compiling one program
run_limit_s: 10  # for one launch
