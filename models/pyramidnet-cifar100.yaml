# Endo (2024) on CIFAR-100, which follows Yamada et al. (2019).
extends: pyramidnet110-270
lr: 0.5
milestones: [150, 225]
epochs: 300
