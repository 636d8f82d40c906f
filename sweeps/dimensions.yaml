# The dimension that UMAP reduces to.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  dimensions: [none, 2, 3, 5, 10]
choices:
  dimensions:
    none: {}
    2: {defenses: [securesplit]}
    3: {defenses: [{name: securesplit, dimensions: 3}]}
    5: {defenses: [{name: securesplit, dimensions: 5}]}
    10: {defenses: [{name: securesplit, dimensions: 10}]}

sizes:
  toy:
    grid: {attack: [villain]}
