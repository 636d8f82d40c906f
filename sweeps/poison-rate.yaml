# The share of the training rows that is poisoned.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  attack.rate: [0.005, 0.01, 0.02, 0.05, 0.1]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
