title: Dimension of the decoder
fills: Table X
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  dim: [192, 384, 512, 768, 1024, 1536, 2048]
