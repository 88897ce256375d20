kind: tlp
epochs: 16
learning_rate: 0.01
batch_size: 256
loss: lambdarank
width: 64
heads: 8
