# Every head on a backbone has that backbone's recipe, the same features, and no auxiliary head.
title: Light decoders
fills: the light decoders' table and figure
base: {dataset: ade20k, stride: 32, auxiliary: false}
vary:
  backbone: [resnet50_plain, facebook/dinov2-small]
  head:
    Linear: {decoder: linear}
    FPN: {decoder: fpn}
    LR-ASPP: {decoder: lraspp}
    LightHam: {decoder: lightham}
    SegFormer: {decoder: segformer}
    DeepLabV3+: {decoder: deeplabv3plus}
    PRSeg-S: {decoder: prseg_s}
    PRSeg-M: {decoder: prseg_m}
    Mean: {decoder: prseg_s, rotation: mean}
baseline: Linear
