version: 1
table:
  label: churn
  id: customer
  held_out: 0.15
model: trees
rounds: 3
sites:
  north: ../north.csv
  south: ../south.csv
