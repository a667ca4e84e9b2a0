# In the middle: it takes the head's gradient as `loss`, and returns its own as `hidden`.
role: follower
model:
  train_net: &net
    name: backbone
    inputs: &inputs [{name: embedded}]
    outputs: [{name: hidden}]
  eval_net: *net
opts:
  - type: AdamW
    grads: &terms
      - {inputs: *inputs, output: {name: hidden}, sens: loss}
    hyper_parameters: {learning_rate: 3e-3}
grad_scalers: *terms
