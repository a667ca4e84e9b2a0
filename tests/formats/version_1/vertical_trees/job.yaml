version: 1
table:
  label: default
  id: customer
  held_out: 0.15
vertical:
  parties:
  - bank
  - shop
model: trees
rounds: 3
sites:
  bank: ../bank.csv
  shop: ../shop.csv
