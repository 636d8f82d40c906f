# Each kind of poisoning by two of ten clients, without a defense and against TOFD with the median.
extends: shared/splitfed.yaml
grid:
  data: [mnist, cifar10]
  split: [even, uneven]
  attack: [none, data, weight, smashed, label, all four]
  defense: [none, tofd+median]
choices:
  data:
    cifar10: {seeds: [11]}
  split:
    uneven: {seeds: [11]}
seeds: [11, 12, 13]

sizes:
  toy:
    grid: {data: [mnist], split: [uneven]}
