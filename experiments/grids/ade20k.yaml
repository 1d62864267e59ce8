title: Comparison on ADE20K
fills: Table II, Figures 1 and 4
base: {dataset: ade20k}
vary:
  model:
    FCN ResNet-50: {decoder: fcn, backbone: resnet50}
    EncNet ResNet-50: {decoder: encnet, backbone: resnet50}
    CCNet ResNet-50: {decoder: ccnet, backbone: resnet50}
    ANN ResNet-50: {decoder: ann, backbone: resnet50}
    PSPNet ResNet-50: {decoder: pspnet, backbone: resnet50}
    OCRNet ResNet-50: {decoder: ocrnet, backbone: resnet50}
    DeepLabV3 ResNet-50: {decoder: deeplabv3, backbone: resnet50}
    DMNet ResNet-50: {decoder: dmnet, backbone: resnet50}
    SegFormer ResNet-50: {decoder: segformer, backbone: resnet50}
    PRSeg-M ResNet-50: {decoder: prseg_m, backbone: resnet50}
    PRSeg-S ResNet-50: {decoder: prseg_s, backbone: resnet50}
    SegFormer MiT-B5: {decoder: segformer, backbone: mit_b5, recipe: segformer}
    PRSeg-M MiT-B5: {decoder: prseg_m, backbone: mit_b5}
    DPT ViT-L: {decoder: dpt, backbone: vit_l}
    UperNet ViT-L: {decoder: upernet, backbone: vit_l}
    SETR ViT-L: {decoder: setr, backbone: vit_l}
    Segmenter ViT-L: {decoder: segmenter, backbone: vit_l}
    PRSeg-S ViT-L: {decoder: prseg_s, backbone: vit_l}
evaluate: [multi_scale]
