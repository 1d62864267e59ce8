# The paper's PSPNet row is the model zoo's 40k schedule; the rest train for Table I's 80k.
title: Comparison on COCO-Stuff 10K
fills: Table IV
base: {dataset: coco_stuff}
vary:
  model:
    PSPNet ResNet-101: {decoder: pspnet, backbone: resnet101, recipe: zoo}
    DANet ResNet-101: {decoder: danet, backbone: resnet101}
    EMANet ResNet-101: {decoder: emanet, backbone: resnet101}
    OCRNet HRNet-W48: {decoder: ocrnet, backbone: hrnet_w48}
    PRSeg-S ResNet-101: {decoder: prseg_s, backbone: resnet101}
    PRSeg-M ResNet-101: {decoder: prseg_m, backbone: resnet101}
evaluate: [multi_scale]
