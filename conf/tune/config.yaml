defaults: [shared, _self_]

task: null  # such as linear-128x768x3072 or conv2d-b1-56x56x64-o64-f3s1, or a [list,of,them]
expression: null  # such as 'Y[i,j] = relu(X[i,j] + b[j])'
shapes: null  # with expression: such as '{X:[8,64],b:[64]}'
frozen: null  # with expression: the inputs that stay the same from call to call
network: null  # such as bert-base or resnet-50, or a list
batch: null  # with network: its tokens or images, or a list of them
module: null  # a Python file that sets MODULE to an nn.Module, and INPUTS to its example inputs; torch.compile runs the winners
tasks: null  # a CSV file with a column of task names
kernel: null  # a Python file that sets TASKS to tasks of your own kernels
dtype: null  # float16, bfloat16 or float32; by default a module's own, or else float16 on a GPU and float32 on a CPU
trials: null  # programs to measure: 32 unless seconds is given; 0 takes the model's first pick
seconds: null  # a budget in time, instead or as well
budget: each  # each task gets the budget; or it is shared, and goes to the tasks that can gain most
out: runs/tuning
search: guided  # guided, evolution, ranked, moses, finetune or random
space: whole  # or constrained: the twentieth that the hardware's constraints keep
workspace_bytes: null  # the most working memory that a kernel may need
winograd: true  # false keeps a NaN or an infinity in a convolution's input from spoiling nearby outputs
draft: null  # a cheap model, such as analytic, whose best 256 are all that `model` ranks
model: null  # a shipped model's name or a folder; by default the first of adapted, shipped and analytic to know the task
device: auto  # the first GPU, else the CPU; cpu, cpu:THREADS, cuda:N; a recorded device to replay, such as h100; or with trials=0, any GPU or YAML file
explain: false  # say why each winner is preferred to the runner-up
dataset: null  # where a recorded device's records are, if they are not shipped
seed: 0
reuse: true  # answer from a stored search, or continue it
specialize: false  # also try the winner with its sizes compiled in
cache: cold  # cold empties L2 before each replay; warm does not
build_limit_s: 60  # for compiling one program
run_limit_s: 10  # for one launch
