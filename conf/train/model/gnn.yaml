kind: gnn
epochs: 16
learning_rate: 0.01
width: 64
depth: 3
plan_features: true
node_width: 32
layers: 2
