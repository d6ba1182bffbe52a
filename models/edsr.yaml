# The schedule of Yoo, Ahn and Sohn (2020), which Santos and Papa (2024) follow.
extends: edsr-baseline
model: edsr
milestones: [200, 400, 600]
epochs: 700
