# Other expansions in the place of the polynomial.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  expander: [none, polynomial, rbf, features]
choices:
  expander:
    none: {}
    polynomial: {defenses: [securesplit]}
    rbf: {defenses: [{name: securesplit, expander: rbf}]}
    features: {defenses: [{name: securesplit, expander: features}]}

sizes:
  toy:
    grid: {attack: [villain]}
