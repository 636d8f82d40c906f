# The attacks that table-1.yaml gives their labels, finding those themselves.
extends: shared/common.yaml
seeds: [11, 12, 13]
grid:
  data: [cifar10, mnist]
  attack: [villain, fu, adaptive]
  defense: [none, securesplit, quorum]
choices:
  attack:
    villain: {attack.knowledge: swapping}
    fu: {attack.knowledge: completion}
    adaptive: {attack.knowledge: swapping}

sizes:
  toy:
    grid: {data: [mnist]}
