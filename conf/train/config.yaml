defaults: [shared, _self_, {model: transformer}]

dataset: ???  # a folder, a shipped dataset (h100, h200, h200-32sm, hopper, cpu), or a [list,of,them]
out: ???  # the model's folder
# model: transformer, or analytic, trees, mlp or gnn. Its settings go as model.epochs=10; --cfg job shows them
test: auto  # networks or tasks to keep out; auto takes the usual test networks or a fifth of the tasks; none keeps none
validation: 0.12  # the share of the other tasks that chooses the epoch
cache: null  # cold, warm or unknown, if the dataset has several
max_rows: 1000000  # a larger dataset is sampled, which bounds memory
seed: 0
