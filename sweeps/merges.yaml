# How the server merges the clients' embeddings.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  model.merge: [concat, mean, max, min, median]
  defense: [none, securesplit]

sizes:
  toy:
    grid: {attack: [villain]}
