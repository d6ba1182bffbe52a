title: tiny-cnn on CIFAR-100, with and without Random Label Smoothing
train: {extends: cifar100-28px, model: tiny-cnn, epochs: 10}
grid:
  rls: [none, "on"]
  seed: [0, 1, 2]
eval: {levels: [10]}
