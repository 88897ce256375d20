kind: trees
trees: 400
leaves: 63
learning_rate: 0.08
