defaults: [shared, _self_]

module: ???  # a Python file that sets MODULE and INPUTS, and perhaps COMPILE_OPTIONS; it runs where its tensors are
calls: 20  # that are timed; each layer gets its median
out: runs/profile
