# Speed does not depend on the weights, so nothing trains and no data is read.
title: Frames per second
fills: Table V
base: {dataset: ade20k, iters: 0}
vary:
  model:
    FCN ResNet-50: {decoder: fcn, backbone: resnet50}
    PSPNet ResNet-50: {decoder: pspnet, backbone: resnet50}
    OCRNet ResNet-50: {decoder: ocrnet, backbone: resnet50}
    DeepLabV3 ResNet-50: {decoder: deeplabv3, backbone: resnet50}
    DMNet ResNet-50: {decoder: dmnet, backbone: resnet50}
    SegFormer ResNet-50: {decoder: segformer, backbone: resnet50}
    PRSeg-S ResNet-50: {decoder: prseg_s, backbone: resnet50}
    PRSeg-M ResNet-50: {decoder: prseg_m, backbone: resnet50}
evaluate: [fps]
