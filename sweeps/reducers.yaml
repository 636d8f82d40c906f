# Other reducers in the place of UMAP.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  reducer: [none, umap, pca, factor-analysis, tsne]
choices:
  reducer:
    none: {}
    umap: {defenses: [securesplit]}
    pca: {defenses: [{name: securesplit, reducer: pca}]}
    factor-analysis: {defenses: [{name: securesplit, reducer: factor-analysis}]}
    tsne: {defenses: [{name: securesplit, reducer: tsne}]}

sizes:
  toy:
    grid: {attack: [villain]}
