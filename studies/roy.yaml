title: Roy et al. (2018). Networks trained on clean digits, with and without an NTT layer
train:
  data: digits:224
  degrade_at: native  # the paper degrades, and then resizes for each network
  method: clean
  crop: none
  batch_size: 50
  epochs: 30  # our choice: the paper stops after 10 epochs without a gain
grid:
  network:
    vgg16: {extends: roy-cnn, model: timm/vgg16.tv_in1k}
    vgg19: {extends: roy-cnn, model: timm/vgg19.tv_in1k}
    resnet50: {extends: roy-cnn, model: timm/resnet50.tv_in1k}
    inception-v3: {extends: roy-cnn, model: timm/inception_v3.tv_in1k, image_size: 299}
    mobilenet: {extends: roy-cnn, model: timm/mobilenetv1_100}
    capsulenet: {extends: capsulenet}
    v-capsnet: {extends: v-capsnet}
  ntt: [false, true]
eval:  # the paper's sigma of 1 is 255 grey levels, and its JPEG quality 0 is our 1
  - {degradation: mono-noise, levels: "25.5:255:25.5", features: last}
  - {degradation: noise, levels: "25.5:255:25.5", features: last}
  - {degradation: mono-salt-pepper, levels: "0.1:1:0.1", features: last}
  - {degradation: window-blur, features: last}
  - {degradation: motion-blur, features: last}
  - {degradation: jpeg, levels: "30:2:2,1", features: last}
  - {degradation: fgsm}
