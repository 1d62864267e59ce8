# As in the paper, the baselines train at the model zoo's 512×1024 and PRSeg at 768².
title: Comparison on Cityscapes
fills: Table III
base: {dataset: cityscapes}
vary:
  model:
    FCN ResNet-50: {decoder: fcn, backbone: resnet50, recipe: zoo}
    EncNet ResNet-50: {decoder: encnet, backbone: resnet50, recipe: zoo}
    ANN ResNet-50: {decoder: ann, backbone: resnet50, recipe: zoo}
    PSPNet ResNet-50: {decoder: pspnet, backbone: resnet50, recipe: zoo}
    CCNet ResNet-50: {decoder: ccnet, backbone: resnet50, recipe: zoo}
    DMNet ResNet-50: {decoder: dmnet, backbone: resnet50, recipe: zoo}
    DeepLabV3 ResNet-50: {decoder: deeplabv3, backbone: resnet50, recipe: zoo}
    SegFormer ResNet-50: {decoder: segformer, backbone: resnet50}
    PRSeg-S ResNet-50: {decoder: prseg_s, backbone: resnet50}
    PRSeg-M ResNet-50: {decoder: prseg_m, backbone: resnet50}
    SegFormer MiT-B5: {decoder: segformer, backbone: mit_b5, recipe: segformer}
    PRSeg-M MiT-B5: {decoder: prseg_m, backbone: mit_b5}
evaluate: [multi_scale]
