title: Endo (2024), Table 3. CIFAR-10 under blur and noise
train:
  extends: [cifar10, pyramidnet110-270]
grid:
  degradation: [blur, noise, salt-pepper]
  method: [clean, mixed, mixed-erase, cutblur, erase-cutblur]
  seed: [0, 1, 2]
