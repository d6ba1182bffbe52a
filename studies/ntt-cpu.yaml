title: tiny-cnn on digits, with and without an NTT layer
train: {data: digits, model: tiny-cnn, method: clean, epochs: 6}
grid:
  ntt: [false, true]
  seed: [0, 1, 2]
eval: {degradation: "noise,mono-salt-pepper,window-blur,motion-blur,jpeg,fgsm"}
