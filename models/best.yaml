# Ours: a wider and longer `fast`, for minutes on one GPU. Layer it over cifar10-jpeg.
extends: fast
model_args: {width: 256, depth: 3}
method: erase-cutblur
pad: 4
lr: 0.05  # fast's rate, scaled by about the inverse square root of the step count
epochs: 200
