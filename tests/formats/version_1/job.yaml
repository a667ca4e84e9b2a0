version: 1
table: {label: churn, id: customer}
sites: [north.csv, south.csv]
model: linear
train:
  optimizer: {name: SGD, lr: 0.1}
  epochs: 2
aggregate: [zero, {name: clip, bound: 2}]
server_optimizer: {name: Adam, lr: 1e-2}
rounds: 3
stop: {name: patience, validations: 5}
metrics: [auc, f1]
simulator: {cohort: 2}
