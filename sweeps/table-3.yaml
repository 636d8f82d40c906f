# The paper's Table 3: three of eight clients collude.
extends: shared/common.yaml
job:
  dataset: {parties: 8}
  attack: {parties: [p1, p3, p5]}
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  defense: [none, trmean, multi-krum, hdbscan, dp, mp, anp, vflip, securesplit, quorum]

sizes:
  toy:
    grid: {defense: [none]}

# Accuracy/ASR in percent, from Dou et al., WWW 2026.
published:
  villain:
    {none: 78/97, trmean: 82/86, multi-krum: 72/82, hdbscan: 80/94, dp: 78/89,
     mp: 79/85, anp: 72/88, vflip: 74/23, securesplit: 86/4}
  fu:
    {none: 75/92, trmean: 82/95, multi-krum: 77/88, hdbscan: 80/83, dp: 79/82,
     mp: 82/84, anp: 78/87, vflip: 75/21, securesplit: 84/7}
  badvfl:
    {none: 80/87, trmean: 83/82, multi-krum: 70/79, hdbscan: 76/88, dp: 83/85,
     mp: 79/78, anp: 81/73, vflip: 74/24, securesplit: 83/6}
  he:
    {none: 74/99, trmean: 76/93, multi-krum: 68/88, hdbscan: 78/98, dp: 77/94,
     mp: 80/94, anp: 78/92, vflip: 77/29, securesplit: 84/5}
  adaptive:
    {none: 78/97, trmean: 82/90, multi-krum: 84/89, hdbscan: 80/96, dp: 77/94,
     mp: 81/96, anp: 82/92, vflip: 76/39, securesplit: 85/14}
