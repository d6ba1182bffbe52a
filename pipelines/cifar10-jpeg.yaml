# CIFAR-10 under JPEG, by the method of Endo (2024). Layer a recipe from models/ over it.
extends: [cifar10, jpeg]
method: erase-cutblur
