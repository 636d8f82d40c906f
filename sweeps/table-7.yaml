# The SecureSplit paper's Table 7: a backdoor by two of ten clients that train in turn.
extends: shared/horizontal.yaml
job:
  mode: u-shaped
  train: {learning_rate: 0.002}
  attack: {name: pixel-backdoor, target: "0"}
seeds: [11, 12, 13]
grid:
  data: [mnist, cifar10]
  split: [even, uneven]
  defense: [no attack, none, safesplit, securesplit, trmean, multi-krum, hdbscan, dp]
choices:
  data:
    cifar10: {attack.target: bird, train.learning_rate: 0.001, seeds: [11]}
  split:
    uneven: {seeds: [11]}
  defense:
    no attack: {attack: null}
    none: {}
    safesplit: {defenses: [safesplit]}
    securesplit: {defenses: [{name: securesplit, window: 2500}]}
    trmean: {defenses: [trmean], seeds: [11]}
    multi-krum: {defenses: [multi-krum], seeds: [11]}
    hdbscan: {defenses: [hdbscan], seeds: [11]}
    dp: {defenses: [dp], seeds: [11]}
figures: [accuracy, attack.asr, attack.asr_floor, detection.recall, detection.honest_dropped]

sizes:
  short:
    job:
      train: {epochs: 4}
  toy:
    grid: {data: [mnist], split: [uneven]}

# Accuracy/ASR in percent, from Dou et al., WWW 2026.
published:
  mnist:
    even:
      {none: 95/92, safesplit: 97/23, securesplit: 98/5, trmean: 91/55, multi-krum: 86/37,
       hdbscan: 90/44, dp: 88/39}
  cifar10:
    even:
      {none: 67/94, safesplit: 66/32, securesplit: 68/4, trmean: 59/66, multi-krum: 57/58,
       hdbscan: 64/39, dp: 62/57}
