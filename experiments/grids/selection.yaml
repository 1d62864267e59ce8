title: Channel selection
fills: Figure 5 (a)
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  selection: [random, fixed, dcsm]
