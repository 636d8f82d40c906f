# What each stage of TOFD adds, with the plain mean as the aggregator.
extends: shared/splitfed.yaml
grid:
  attack: [mild data, mild smashed, label]
  stages: [none, "1", "2", 1+2, 1+2+3]
choices:
  stages:
    none: {}
    "1": {defenses: [{name: tofd, purify: false, decouple: false}]}
    "2": {defenses: [{name: tofd, infer: false, decouple: false}]}
    1+2: {defenses: [{name: tofd, decouple: false}]}
    1+2+3: {defenses: [tofd]}

sizes:
  toy:
    grid: {attack: [label]}
