# How far poisoned rows lie from honest ones, in each of the filter's three spaces.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  defense: [securesplit]
figures: [attack.separation.merged, attack.separation.reduced, attack.separation.expanded]

sizes:
  toy:
    grid: {attack: [villain]}
    figures: [attack.separation.merged, attack.separation.reduced, attack.separation.expanded]
