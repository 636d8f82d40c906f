# The filter with parts taken out.
extends: shared/common.yaml
grid:
  attack: [villain, fu, badvfl, he, adaptive]
  variant: [none, I, II, III, IV, V, VI, full]
choices:
  variant:
    none: {}
    I: {defenses: [{name: securesplit, variant: I}]}
    II: {defenses: [{name: securesplit, variant: II}]}
    III: {defenses: [{name: securesplit, variant: III}]}
    IV: {defenses: [{name: securesplit, variant: IV}]}
    V: {defenses: [{name: securesplit, variant: V}]}
    VI: {defenses: [{name: securesplit, variant: VI}]}
    full: {defenses: [securesplit]}

sizes:
  toy:
    grid: {attack: [villain]}

# ASR in percent, from Dou et al., WWW 2026.
published:
  villain: {none: 76, I: 61, II: 67, III: 49, IV: 52, V: 4, VI: 19, full: 6}
