# The advertiser's categories. FTRL trains the wide weights, and Adam the deep ones with a local L2 term.
role: follower
model:
  train_net:
    name: advertiser_bottom
    inputs: &inputs [{name: advertiser_codes}]
    outputs:
      - &wide {name: advertiser_wide, compress_type: min_max, bit_num: 6}
      - &deep {name: advertiser_deep, compress_type: min_max, bit_num: 6}
      - {name: advertiser_l2, destination: local}
  eval_net:
    inputs: *inputs
    outputs: [*wide, *deep]
opts:
  - type: FTRL
    params: [{name: wide}]
    grads:
      - {inputs: *inputs, output: {name: advertiser_wide}, sens: loss}
    hyper_parameters: {learning_rate: 0.3, initial_accum: 0.1, l1: 1e-6, l2: 1e-6}
  - type: Adam
    params: [{name: deep}]
    grads:
      - {inputs: *inputs, output: {name: advertiser_deep}, sens: loss}
      - {inputs: *inputs, output: {name: advertiser_l2}}
    hyper_parameters: {learning_rate: 1e-3}
