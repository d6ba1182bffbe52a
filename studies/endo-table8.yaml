title: Endo (2024), Table 8. The share of samples that are degraded
train:
  extends: [cifar10-jpeg, vgg16]
grid:
  share_degraded: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
