# One cell of Table 1, without and with the filter: small enough for the size `paper` on a CPU.
extends: shared/common.yaml
grid:
  defense: [none, securesplit]

# Accuracy/ASR in percent, from Dou et al., WWW 2026.
published: {none: 84/76, securesplit: 85/6}
