# Roy et al. (2018): Adam, whose rate falls by a tenth in each epoch.
model: capsulenet
model_args: {rounds: 3, decoder: true}
image_size: 104
lr: 0.001
weight_decay: 0
schedule: step
milestones: 1:100
gamma: 0.9
warmup_epochs: 0
