# The word table is used here and in the head, so it gets a gradient by both paths.
role: follower
model:
  train_net: &net
    name: embedding
    inputs: &inputs [{name: characters}]
    outputs: [{name: embedded}, {name: word_table}]
  eval_net: *net
opts:
  - type: AdamW
    grads:
      - {inputs: *inputs, output: {name: embedded}, sens: hidden}
      - {inputs: *inputs, output: {name: word_table}, sens: loss}
    hyper_parameters: {learning_rate: 3e-3}
