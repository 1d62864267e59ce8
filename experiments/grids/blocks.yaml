title: Number of DPR-Blocks
fills: Table IX
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  blocks: [1, 2, 3, 4, 5, 6]
