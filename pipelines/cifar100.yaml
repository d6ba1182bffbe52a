# CIFAR-100 (Krizhevsky 2009).
data: cifar100
