title: Endo (2024), Table 2. Five methods and three networks on CIFAR-10 under JPEG
train:
  extends: cifar10-jpeg
grid:
  extends: [vgg16, resnet50, pyramidnet110-270]
  method: [clean, mixed, mixed-erase, cutblur, erase-cutblur]
  seed: [0, 1, 2]
