kind: transformer
epochs: 30
learning_rate: 0.003
width: 128
depth: 3
token_width: 32
layers: 2
heads: 2
