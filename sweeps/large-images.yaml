# The paper's comparison on CINIC-10 and ImageNette. VGG-19 needs a GPU.
extends: shared/common.yaml
control: true
job:
  dataset: {partition: strips}
  model: {architecture: conv}
grid:
  data: [cinic10, imagenette]
  attack: [none, villain, fu, badvfl, he, adaptive]
  defense: [none, trmean, multi-krum, hdbscan, dp, mp, anp, vflip, securesplit, quorum]
choices:
  data:
    cinic10: {dataset.name: cinic10}
    imagenette: {dataset.name: imagenette, dataset.image_size: 64, attack.target: n01440764}

sizes:
  paper:
    job:
      model: {architecture: vgg19, bottom: []}
  toy:
    grid: {defense: [none]}
    choices:
      data:
        cinic10: {dataset.name: digits}
        imagenette: {dataset.name: digits, attack.target: "0"}
