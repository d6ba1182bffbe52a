# Endo (2024) trains it as it does VGG16.
extends: vgg16
model: resnet50
decay_all: true
