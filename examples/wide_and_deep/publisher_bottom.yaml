# The publisher's own counts, cut into bins. FTRL trains the wide weights, and Adam the deep ones with a local L2 term.
role: leader
model:
  train_net:
    name: publisher_bottom
    inputs: &inputs [{name: publisher_codes}]
    outputs:
      - &wide {name: publisher_wide}
      - &deep {name: publisher_deep}
      - {name: publisher_l2, destination: local}
  eval_net:
    inputs: *inputs
    outputs: [*wide, *deep]
opts:
  - type: FTRL
    params: [{name: wide}]
    grads:
      - {inputs: *inputs, output: {name: publisher_wide}, sens: loss}
    hyper_parameters: {learning_rate: 0.3, initial_accum: 0.1, l1: 1e-6, l2: 1e-6}
  - type: Adam
    params: [{name: deep}]
    grads:
      - {inputs: *inputs, output: {name: publisher_deep}, sens: loss}
      - {inputs: *inputs, output: {name: publisher_l2}}
    hyper_parameters: {learning_rate: 1e-3}
