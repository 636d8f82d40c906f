# PYTHONPATH=examples/own_method securesplit sweep examples/own_method/compare.yaml --out runs/mine
job:
  dataset: {name: digits}
  train: {epochs: 20, batch_size: 100}
  attack: {name: "my_methods:Offset", parties: [p3], target: "0", rate: 0.05, magnitude: 8,
           start_epoch: 8, boost: true, swap: true}
seeds: [1, 2]
control: true
grid:
  defense: [none, norm-cap]
choices:
  defense:
    none: {defenses: []}
    norm-cap: {defenses: [{name: "my_methods:NormCap", factor: 2}]}
