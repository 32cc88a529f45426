# One causal 3x3x3 convolution, as in Wan's decoder. It needs no model and no ComfyUI:
#   tacit run conv3d.yaml --set conv.route=torch
tacit_workflow: 1
nodes:
  x:
    class_type: TacitRandomTensor
    inputs: {shape: 1x96x5x60x104, seed: 1}
  weight:
    class_type: TacitRandomTensor
    inputs: {shape: 96x96x3x3x3, seed: 2, scale: 0.02}
  conv:
    class_type: TacitConv3d
    inputs:
      x: [x, tensor]
      weight: [weight, tensor]
      padding: causal
  shown:
    class_type: PreviewAny
    inputs:
      source: [conv, report]
