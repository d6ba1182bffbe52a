# Endo (2024) on CIFAR-10.
model: vgg16
optimizer: radam
lr: 0.001
weight_decay: 0.0001
schedule: step
milestones: []  # a constant rate
warmup_epochs: 0
epochs: 500  # the default of the paper's code
decay_all: true
