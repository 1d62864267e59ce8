title: Components of the DPR-Block
fills: Table VII
base: {dataset: ade20k, backbone: resnet50, decoder: prseg_s}
vary:
  components:
    FC: {rotate_ratio: 0}
    PRM + FC: {selection: fixed}
    DCSM + PRM + FC: {selection: dcsm}
