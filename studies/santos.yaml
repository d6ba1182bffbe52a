title: Santos and Papa (2024). Random Label Smoothing on CIFAR-100
train:
  extends: cifar100-28px
grid:
  network:
    resnet18: {extends: resnet18}
    resnet18-cutout: {extends: resnet18, clean_box: cutout}
    pyramidnet-shakedrop: {extends: pyramidnet-cifar100}
  rls: [none, "on"]
  seed: [0, 1, 2, 3, 4]
eval:
  levels: [90, 50, 10]  # the paper's measure is the clean column
