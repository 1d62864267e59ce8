title: Effective receptive field
fills: Figure 6
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  model:
    No rotation: {rotate_ratio: 0}
    Rotation: {}
evaluate: [erf]
