# Whether the defenses hold when blocks travel in fewer bits.
extends: shared/common.yaml
grid:
  defense: [none, securesplit, quorum]
  bits: [32, 16, 8]
choices:
  bits:
    32: {}
    16: {train.wire_bits: 16}
    8: {train.wire_bits: 8}

sizes:
  toy:
    grid: {defense: [none]}
