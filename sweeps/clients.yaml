# The number of clients, of which one attacks.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  dataset.parties: [2, 4, 6, 8]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
