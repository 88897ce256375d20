defaults: [shared, _self_]

module: ???  # a Python file that sets MODULE and INPUTS, or a [list,of,them]; it runs where its tensors are
sequences: 12  # for each: all passes, none, and random ones
seed: 0
out: ???  # the folder that the records are added to
