kind: mlp
epochs: 16
learning_rate: 0.01
batch_size: 256
width: 64
depth: 3
plan_features: true
kernelwise: true
