title: Patch rotation strategy
fills: Table VIII
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  rotation: [random, clockwise]
