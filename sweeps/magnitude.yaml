# The trigger's size.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  attack.magnitude: [0.5, 1, 2, 4, 8]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
