# Table III's ResNet-50 rows, all with PRSeg's 768² crop and sliding windows.
title: Comparison on Cityscapes at an equal crop
fills: the fair form of Table III
base: {dataset: cityscapes}
vary:
  model:
    FCN ResNet-50: {decoder: fcn, backbone: resnet50}
    EncNet ResNet-50: {decoder: encnet, backbone: resnet50}
    ANN ResNet-50: {decoder: ann, backbone: resnet50}
    PSPNet ResNet-50: {decoder: pspnet, backbone: resnet50}
    CCNet ResNet-50: {decoder: ccnet, backbone: resnet50}
    DMNet ResNet-50: {decoder: dmnet, backbone: resnet50}
    DeepLabV3 ResNet-50: {decoder: deeplabv3, backbone: resnet50}
    SegFormer ResNet-50: {decoder: segformer, backbone: resnet50}
    PRSeg-S ResNet-50: {decoder: prseg_s, backbone: resnet50}
    PRSeg-M ResNet-50: {decoder: prseg_m, backbone: resnet50}
evaluate: [multi_scale]
