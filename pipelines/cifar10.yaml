# CIFAR-10 (Krizhevsky 2009). Layer a degradation and a recipe from models/ over it.
data: cifar10
