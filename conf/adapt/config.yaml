defaults: [shared, _self_]

seconds: 60  # of measuring; probing and training take a little longer
device: auto  # the first GPU, else the CPU; or cpu, cpu:THREADS, cuda:N, cuda:N/32sm
model: transformer  # to start from: a shipped neural model, or a saved one's folder
method: auto  # joint, finetune, moses or scratch; auto is joint, or finetune without source records
steps: null  # of training; by default ten passes over the records, and at least 200
source: null  # for joint: records that the model was trained on; by default the shipped ones
out: null  # a dataset that the records are added to; by default one beside the adapted model
seed: 0
