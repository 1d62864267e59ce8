title: Group size
fills: Figure 5 (b)
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  group_size: [2, 4, 8, 16]
