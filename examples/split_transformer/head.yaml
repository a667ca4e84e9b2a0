# Scores the next characters with the embedding's word table.
role: leader
model:
  train_net:
    name: head
    inputs: &inputs [{name: hidden}, {name: word_table}, {name: following}]
    outputs: &outputs [{name: loss}]
  eval_net: {inputs: *inputs, outputs: *outputs, gt: following}
opts:
  - type: AdamW
    grads: &terms
      - {inputs: *inputs, output: {name: loss}}
    hyper_parameters: {learning_rate: 3e-3}
grad_scalers: *terms
hyper_parameters: {epochs: 3, batch_size: 32}
