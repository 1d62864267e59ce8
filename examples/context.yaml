title: Pooled context against rotation
base: {dataset: ade20k, backbone: resnet50, module: context_head.py}
vary:
  decoder: [prseg_s, ContextHead]
  head.window: [3, 15]
