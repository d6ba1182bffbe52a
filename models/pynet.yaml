# Ignatov, Van Gool and Timofte (2020) on Zurich RAW, with the last level's batch size for all.
task: restore
model: pynet
patches: 1
batch_size: 12
lr: 0.00005
schedule: step
milestones: []
warmup_epochs: 0
epochs: 125
