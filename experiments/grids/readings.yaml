# Other ways to read the paper; docs/papers.md explains each. Every row differs from the default in one thing.
title: Readings of PRSeg-S
fills: the readings' table
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  reading:
    Default: {}
    Within windows: {rotation: window}
    Comparing gradient: {selector_gradient: compare}
    Residual blocks: {residual: true}
    Prose's concatenation: {skip: backbone}
evaluate: [sliding, selector]
