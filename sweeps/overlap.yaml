# The share of each client's features that all clients hold.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  dataset.overlap: [0, 0.2, 0.4]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
