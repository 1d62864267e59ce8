title: Rotate ratio
fills: Figure 5 (c)
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  rotate_ratio: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
