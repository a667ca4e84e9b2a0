# Joins both organisations' outputs, and has the label.
role: leader
model:
  train_net:
    name: publisher_top
    inputs: &inputs
      - {name: publisher_wide}
      - {name: publisher_deep}
      - {name: advertiser_wide}
      - {name: advertiser_deep}
      - {name: clicked}
    outputs: &outputs [{name: logits}, {name: loss}]
  eval_net: {inputs: *inputs, outputs: *outputs, gt: clicked}
opts:
  - type: Adam
    grads:
      - {inputs: *inputs, output: {name: loss}}
    hyper_parameters: {learning_rate: 1e-3}
grad_scalers:
  - {inputs: *inputs, output: {name: loss}}
hyper_parameters: {epochs: 6, batch_size: 64}
