title: Endo (2024), Table 7. The chance of a box
train:
  extends: [cifar10-jpeg, vgg16]
grid:
  box_prob: [0, 0.2, 0.4, 0.6, 0.8, 1]
