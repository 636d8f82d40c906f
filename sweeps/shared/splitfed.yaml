extends: horizontal.yaml
job:
  mode: splitfed
  train: {learning_rate: 0.005}
figures: [accuracy, detection.recall, detection.honest_dropped]

choices:
  attack:
    none: {attack: null}
    data: {attack.name: data, attack.data_noise: 10}
    weight: {attack.name: weight, attack.reverse: 5}
    smashed: {attack.name: smashed, attack.smashed_noise: 3}
    label: {attack.name: label}
    all four: {attack.name: combined, attack.data_noise: 10, attack.smashed_noise: 3, attack.reverse: 5}
    mild data: {attack.name: data}
    mild smashed: {attack.name: smashed}
  defense:
    none: {}
    tofd+median: {defenses: [tofd, median]}

sizes:
  short:
    job:
      train: {epochs: 8}
    choices:
      data:
        cifar10: {train.epochs: 4}
