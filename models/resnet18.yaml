# Santos and Papa (2024) on CIFAR-100.
model: resnet18
optimizer: sgd
lr: 0.1  # our reading of "10e-2"
schedule: step
milestones: [80, 120, 160]
warmup_epochs: 0
epochs: 200  # our choice, as is the default weight decay
decay_all: true
