title: One model for four degradations
train: {data: cifar10, model: tiny-cnn, method: erase-cutblur}
grid:
  run:
    clean: {method: clean}
    mixture: {degradation: "jpeg,blur,noise,salt-pepper"}
eval:
  - {degradation: "jpeg,blur,noise,salt-pepper,blur+noise+jpeg"}
  - {degradation: blur+jpeg, grid: 5}
