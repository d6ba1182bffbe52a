# Santos and Papa (2024): CIFAR-100 in random crops of 28 px, with no degradation.
extends: cifar100
method: clean
crop: patch
