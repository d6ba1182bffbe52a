title: Endo (2024), Table 5. Tiny ImageNet
train:
  extends: [tiny-imagenet, resnet56]
grid:
  degradation: [jpeg, blur, noise, salt-pepper]
  method: [clean, mixed, mixed-erase, cutblur, erase-cutblur]
