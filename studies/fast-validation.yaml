title: The fast recipe's method and learning rate, on a validation split
train:
  extends: [cifar10-jpeg, fast]
  val_share: 0.1
grid:
  method: [cutblur, erase-cutblur, mixed]
  lr: [0.08, 0.12, 0.18]
eval:
  split: val
