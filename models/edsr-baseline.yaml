# Lim et al. (2017) at x4. On DIV2K's 800 images an epoch is 1,000 steps.
task: restore
model: edsr-baseline
scale: 4
patches: 20
lr: 0.0001
schedule: step
milestones: [200]
gamma: 0.5
warmup_epochs: 0
epochs: 300
