# Ours: a short schedule for CIFAR-10 on one GPU, after Jordan (2024). Layer it over cifar10-jpeg.
model: whitened-cnn
model_args: {width: 128, depth: 2}
method: cutblur  # erasing under-fits in so few epochs
pad: 2
label_smoothing: 0.2
batch_size: 1000
optimizer: muon
lr: 0.12
momentum: 0.6
weight_decay: 0  # the network keeps the norm of its filters constant
schedule: linear
warmup_epochs: 0
epochs: 24
test_every: 0
