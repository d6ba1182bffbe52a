# A network with its optimiser and schedule. Layer it over a recipe from pipelines/.
model: small-cnn
optimizer: sgd
lr: 0.1
schedule: step
epochs: 30
milestones: [15, 25]
