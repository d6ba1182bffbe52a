title: Endo (2024), Table 6. The nine combinations of boxes
train:
  extends: [cifar10-jpeg, vgg16]
grid:
  clean_box: [none, erase, cutblur]
  degraded_box: [none, erase, cutblur]
