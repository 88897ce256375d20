kind: mlp
epochs: 30
learning_rate: 0.003
width: 128
depth: 3
