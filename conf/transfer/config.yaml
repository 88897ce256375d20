defaults: [shared, _self_]

model: transformer  # a saved neural model's folder, or a shipped one: mlp, transformer or gnn
dataset: ???  # records of the new device
out: ???  # the adapted model's folder
method: auto  # joint, finetune, moses, scratch or frozen; auto is the better of scratch and joint (or finetune)
source: null  # for joint and adversarial: records that the model was trained on; by default the shipped ones
test: auto  # networks or tasks to keep out, as for train
steps: null  # by default ten passes over the records, and at least 200
learning_rate: 0.003
ratio: 0.5  # moses: the share of the weights that take gradient steps
decay: 0.05  # moses: the share that each of the others loses
adversarial: 0  # moses: the weight of the term that hides the device, such as 0.1
cache: null  # cold, warm or unknown, if the dataset has several
max_rows: 1000000  # a larger dataset is sampled
seed: 0
tensorboard: false  # also write the curves for TensorBoard, which needs the tensorboard extra
runtime: costmodel  # or pytorch, to adapt the model of library kernels: the shipped one, unless model= is a folder
device: null  # pytorch: the YAML file of the records' GPU, if the catalogue lacks it
