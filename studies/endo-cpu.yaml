title: The five methods of Endo (2024) with a network that a CPU can train
train:
  extends: cifar10-jpeg
  model: small-cnn
grid:
  run:
    clean: {method: clean}
    mixed: {method: mixed}
    mixed-erase: {method: mixed-erase}
    cutblur: {method: cutblur}
    erase-cutblur: {}
    clean-60: {method: clean, epochs: 60}
    erase-cutblur-60: {epochs: 60}
