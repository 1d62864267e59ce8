title: One-hot against Hadamard in pix2pix
fills: the Hadamard paper's Tables 1 and 2 and Figure 2
base: {dataset: celebamask_hq, decoder: pix2pix}
vary:
  backbone: [unet, resunet, vgg_unet, unet3plus]
  encoding: [onehot, onehot_tanh, hadamard]
evaluate: [robustness]
