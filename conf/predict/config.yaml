defaults: [shared, _self_]

programs: ???  # a Parquet or CSV file with the columns task, family, and the family's knobs or schedule
device: auto  # this host's, or a recorded one such as h100
model: transformer  # a saved model's folder, or a shipped model: analytic, trees, mlp, transformer, gnn, or on a CPU blend
out: ???  # the same table with predicted_us: CSV if the name ends in .csv or .tsv, and otherwise Parquet
