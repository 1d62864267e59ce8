title: Final concatenation
fills: Section IV-C
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  concat: [false, true]
