defaults: [shared, _self_]

action: summary  # summary, validate, merge, compact, card or export; it may also be the first word after `dataset`
dataset: ???  # a folder, a shipped dataset (h100, h200, h200-32sm, hopper, cpu, cpu-networks), or a [list,of,them]
out: null  # with merge: the dataset that the rows are added to; with export: a folder for T4 files
