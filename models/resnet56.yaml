# Endo (2024) on Tiny ImageNet, by the paper's text. Its code has gamma 0.2 and weight_decay 0.0005.
model: resnet56
optimizer: sgd
lr: 0.1
weight_decay: 0.0001
schedule: step
milestones: [60, 120, 160, 200, 240, 280]
warmup_epochs: 0
epochs: 300  # our choice: the paper gives only the drops
decay_all: true
