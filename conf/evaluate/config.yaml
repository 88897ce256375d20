defaults: [shared, _self_]

dataset: ???  # a folder, a shipped dataset (h100, h200, h200-32sm, hopper, cpu, cpu-networks), or a [list,of,them]
model: transformer  # a saved model's folder, or a shipped model: analytic, trees, mlp, transformer, gnn, or on a CPU blend
# A [list,of,them], or a folder of models as a multirun leaves it, is compared on the same tasks with the first
out: runs/evaluation
test: auto  # networks, tasks or devices to score; auto takes the test split that was saved with the model
cache: null  # cold, warm or unknown, if the dataset has several
max_rows: 5000000  # more than this is refused, not sampled
