# Roy et al. (2018) give no recipe. This is ours: that of CapsuleNet, at a rate for pretrained weights.
extends: capsulenet
model: v-capsnet
model_args: null
pretrained: true
image_size: 224
lr: 0.0001
