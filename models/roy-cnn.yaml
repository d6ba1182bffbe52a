# Roy et al. (2018): a pretrained timm backbone under a new head. Add --model timm/NAME.
pretrained: true
head: roy
image_size: 224
optimizer: sgd
lr: 0.0001
momentum: 0.5
weight_decay: 0
schedule: step
milestones: []
warmup_epochs: 0
