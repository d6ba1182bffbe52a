title: Endo (2024), Table 4. CIFAR-100
train:
  extends: [cifar100, pyramidnet-cifar100]
grid:
  degradation: [jpeg, blur, noise, salt-pepper]
  method: [clean, mixed, mixed-erase, cutblur, erase-cutblur]
