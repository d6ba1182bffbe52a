# Endo (2024) on CIFAR-10.
model: pyramidnet110-270
optimizer: sgd
lr: 0.1
weight_decay: 0.0001
schedule: step
milestones: [75, 150]
warmup_epochs: 0
epochs: 200  # our choice: the paper gives only the drops
decay_all: true
