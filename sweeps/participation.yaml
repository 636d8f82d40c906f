# The share of the clients that is asked in each step.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  train.participation: [0.5, 0.75, 1]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
