defaults: [shared, _self_]

dataset: ???  # a folder, a shipped dataset (h100, h200, h200-32sm, hopper, cpu), or a [list,of,them]
model: transformer  # a saved model's folder, or a shipped model: analytic, trees, mlp, transformer or gnn
out: runs/evaluation
test: auto  # networks or tasks to score; auto takes those that the model has not seen
cache: null  # cold, warm or unknown, if the dataset has several
max_rows: 5000000  # more than this is refused, not sampled
