# The weight aggregators without TOFD, against all four attacks at once. Bulyan needs 11 clients.
extends: shared/splitfed.yaml
job:
  dataset: {parties: 11}
grid:
  attack: [all four]
  split: [even, uneven]
  aggregator: [mean, median, trimmed-mean, krum, bulyan, fltrust]
choices:
  aggregator:
    mean: {}
    median: {defenses: [median]}
    trimmed-mean: {defenses: [{name: trimmed-mean, malicious: 2}]}
    krum: {defenses: [{name: krum, malicious: 2}]}
    bulyan: {defenses: [{name: bulyan, malicious: 2}]}
    fltrust: {defenses: [fltrust]}
figures: [accuracy]

sizes:
  toy:
    grid: {split: [even]}
