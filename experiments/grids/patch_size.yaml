title: Receptive field of the discriminator
fills: the Hadamard paper's Table 3
base: {dataset: celebamask_hq, backbone: unet, decoder: pix2pix, recipe: subset}
vary:
  patch_size: [16, 30, 70, 142, 286]
  encoding: [onehot, onehot_tanh, hadamard]
