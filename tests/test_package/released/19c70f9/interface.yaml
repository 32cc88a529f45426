NODE_CLASS_MAPPINGS: {}
NODE_DISPLAY_NAME_MAPPINGS: {}
WEB_DIRECTORY: {}
Decoder:
  base object: {}
Decoder.decode:
  self: {required: true, position: 0}
  latent: {required: true, position: 1}
  vram_budget: {default: null}
  output_device: {default: cpu}
  route: {default: auto}
  seed: {default: 0}
  algorithm: {default: direct}
Decoder.stream:
  self: {required: true, position: 0}
  latent: {required: true, position: 1}
  vram_budget: {default: null}
  output_device: {default: cpu}
  route: {default: auto}
  seed: {default: 0}
  algorithm: {default: direct}
TacitError:
  base Exception: {}
  base BaseException: {}
  base object: {}
conv3d:
  x: {required: true, position: 0}
  weight: {required: true, position: 1}
  bias: {default: null, position: 2}
  stride: {default: 1, position: 3}
  padding: {default: 0, position: 4}
  dilation: {default: 1, position: 5}
  groups: {default: 1, position: 6}
  padding_mode: {default: zeros}
  route: {default: auto}
int_mm:
  a: {required: true, position: 0}
  b: {required: true, position: 1}
linear:
  x: {required: true, position: 0}
  weight: {required: true, position: 1}
  bias: {default: null, position: 2}
  route: {default: auto}
load_vae:
  path: {required: true, position: 0}
  device: {default: null, position: 1}
  dtype: {default: null, position: 2}
matmul:
  a: {required: true, position: 0}
  b: {required: true, position: 1}
  route: {default: auto}
safe_gemm:
  route: {default: auto, position: 0}
scaled_mm:
  a: {required: true, position: 0}
  b: {required: true, position: 1}
  scale_a: {required: true, position: 2}
  scale_b: {required: true, position: 3}
  bias: {default: null, position: 4}
  out_dtype: {default: null, position: 5}
tacit:
  argument 0:
    required: true
    fewest: 1
    most: null
    choices: [decode, run, doctor, bench]
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
tacit decode:
  argument 0: {required: true, fewest: 1, most: null}
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --vae: {required: true, fewest: 1, most: 1}
  -o: {required: true, fewest: 1, most: 1}
  --output: {required: true, fewest: 1, most: 1}
  --fps:
    default: null
    fewest: 1
    most: 1
    refuses: ['0', '-1', 2GiB, 832x480x81, word]
  --vram-budget:
    default: null
    fewest: 1
    most: 1
    refuses: ['0', '-1', '16', '1.5', 30000/1001, 832x480x81, word]
  --route:
    default: auto
    fewest: 1
    most: 1
    choices: [auto, sm90, sm80, sm75, simt, torch]
  --algorithm:
    default: direct
    fewest: 1
    most: 1
    choices: [direct, winograd]
  --seed:
    default: 0
    fewest: 1
    most: 1
    refuses: ['1.5', 30000/1001, 2GiB, 832x480x81, word]
  --device: {default: null, fewest: 1, most: 1}
  --dtype:
    default: null
    fewest: 1
    most: 1
    choices: [bf16, fp16, fp32]
tacit run:
  argument 0: {required: true, fewest: 1, most: 1}
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --set:
    default: []
    fewest: 1
    most: 1
    repeats: true
  --input-dir: {default: null, fewest: 1, most: 1}
  --models-dir: {default: null, fewest: 1, most: 1}
  --output-dir: {default: output, fewest: 1, most: 1}
  --device: {default: null, fewest: 1, most: 1}
  --dry-run: {default: false, fewest: 0, most: 0}
  --json: {default: false, fewest: 0, most: 0}
  --comfyui: {default: null, fewest: 1, most: 1}
  --server: {default: null, fewest: 1, most: 1}
tacit doctor:
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --json: {default: false, fewest: 0, most: 0}
tacit bench:
  argument 0:
    default: null
    fewest: 0
    most: 1
    choices: [conv3d, gemm, decode, budget, winograd, families]
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --json: {default: null, fewest: 1, most: 1}
  --size:
    default: null
    fewest: 1
    most: 1
    repeats: true
    refuses: ['0', '-1', '16', '1.5', 30000/1001, 2GiB, word]
  --family:
    default: null
    fewest: 1
    most: 1
    repeats: true
    choices: [LTX 0.9.0, LTX 0.9.1, LTX 0.9.5, LTX 2.0, LTX 2.3, HunyuanVideo 1.5, HunyuanVideo, CogVideoX, Mochi, Cosmos, SeedVR2]
  --comfyui: {default: null, fewest: 1, most: 1}
python -m comfyui_tacit.demo:
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --verbose: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --set:
    default: []
    fewest: 1
    most: 1
    repeats: true
  --input-dir: {default: null, fewest: 1, most: 1}
  --models-dir: {default: null, fewest: 1, most: 1}
  --output-dir: {default: output, fewest: 1, most: 1}
  --device: {default: null, fewest: 1, most: 1}
  --dry-run: {default: false, fewest: 0, most: 0}
  --json: {default: false, fewest: 0, most: 0}
  --comfyui: {default: null, fewest: 1, most: 1}
  --server: {default: null, fewest: 1, most: 1}
python -m comfyui_tacit.demo.train:
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --seconds:
    default: 110
    fewest: 1
    most: 1
    refuses: [30000/1001, 2GiB, 832x480x81, word]
  --output: {required: true, fewest: 1, most: 1}
  --scenes:
    default: 64
    fewest: 1
    most: 1
    refuses: ['1.5', 30000/1001, 2GiB, 832x480x81, word]
  --eager: {default: false, fewest: 0, most: 0}
python -m comfyui_tacit.benchmarks.charts:
  argument 0: {required: true, fewest: 1, most: null}
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --output: {required: true, fewest: 1, most: 1}
python -m comfyui_tacit.benchmarks.video_memory:
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --size:
    default: [832, 480]
    fewest: 2
    most: 2
    refuses: ['1.5', 30000/1001, 2GiB, 832x480x81, word]
  --vae-width:
    default: 96
    fewest: 1
    most: 1
    refuses: ['1.5', 30000/1001, 2GiB, 832x480x81, word]
install.py:
  -h: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --help: {default: ==SUPPRESS==, fewest: 0, most: 0}
  --fallback-cuda:
    default: null
    fewest: 1
    most: 1
    choices: ['12', '13']
TacitVAEDecode inputs:
  samples:
    position: 0
    type: LATENT
    required: true
    layout: []
  vae:
    position: 1
    type: VAE
    required: true
    layout: []
  route:
    position: 2
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch]
    default: auto
    layout: []
  vram_budget:
    position: 3
    type: FLOAT
    default: 0.0
    min: 0.0
    max: 1024.0
    layout: []
  decoder_seed:
    position: 4
    type: INT
    default: 0
    min: 0
    max: 18446744073709551615
    layout: []
  algorithm:
    position: 5
    type: COMBO
    choices: [direct, winograd]
    default: direct
    layout: []
TacitVAEDecode function:
  samples: {required: true}
  vae: {required: true}
  route: {default: auto}
  vram_budget: {default: 0.0}
  decoder_seed: {default: 0}
  algorithm: {default: direct}
TacitVAEDecode:
  output 0: {type: IMAGE, name: IMAGE}
  FUNCTION: {name: decode}
TacitAccelerateVAE inputs:
  vae:
    position: 0
    type: VAE
    required: true
    layout: []
  route:
    position: 1
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch]
    default: auto
    layout: []
  vram_budget:
    position: 2
    type: FLOAT
    default: 0.0
    min: 0.0
    max: 1024.0
    layout: []
  decoder_seed:
    position: 3
    type: INT
    default: 0
    min: 0
    max: 18446744073709551615
    layout: []
  algorithm:
    position: 4
    type: COMBO
    choices: [direct, winograd]
    default: direct
    layout: []
TacitAccelerateVAE function:
  vae: {required: true}
  route: {default: auto}
  vram_budget: {default: 0.0}
  decoder_seed: {default: 0}
  algorithm: {default: direct}
TacitAccelerateVAE:
  output 0: {type: VAE, name: VAE}
  FUNCTION: {name: accelerate}
TacitDecodeToVideo inputs:
  samples:
    position: 0
    type: LATENT
    required: true
    layout: []
  vae:
    position: 1
    type: VAE
    required: true
    layout: []
  fps:
    position: 2
    type: FLOAT
    required: true
    default: 16.0
    min: 0.01
    max: 1000
    layout: []
  filename_prefix:
    position: 3
    type: STRING
    required: true
    default: video/Tacit
    layout: []
  audio:
    position: 4
    type: AUDIO
    layout: []
  format:
    position: 5
    type: COMBO
    choices: [mp4, webm]
    default: mp4
    layout: []
  route:
    position: 6
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch]
    default: auto
    layout: []
  vram_budget:
    position: 7
    type: FLOAT
    default: 0.0
    min: 0.0
    max: 1024.0
    layout: []
  decoder_seed:
    position: 8
    type: INT
    default: 0
    min: 0
    max: 18446744073709551615
    layout: []
  algorithm:
    position: 9
    type: COMBO
    choices: [direct, winograd]
    default: direct
    layout: []
TacitDecodeToVideo function:
  samples: {required: true}
  vae: {required: true}
  fps: {required: true}
  filename_prefix: {required: true}
  audio: {default: null}
  format: {default: mp4}
  route: {default: auto}
  vram_budget: {default: 0.0}
  decoder_seed: {default: 0}
  algorithm: {default: direct}
TacitDecodeToVideo:
  FUNCTION: {name: save}
  OUTPUT_NODE: {}
TacitSafeGEMMModel inputs:
  model:
    position: 0
    type: MODEL
    required: true
    layout: []
  route:
    position: 1
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch, padded]
    default: auto
    layout: []
TacitSafeGEMMModel function:
  model: {required: true}
  route: {default: auto}
TacitSafeGEMMModel:
  output 0: {type: MODEL, name: MODEL}
  FUNCTION: {name: protect}
TacitSafeGEMMCLIP inputs:
  clip:
    position: 0
    type: CLIP
    required: true
    layout: []
  route:
    position: 1
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch, padded]
    default: auto
    layout: []
TacitSafeGEMMCLIP function:
  clip: {required: true}
  route: {default: auto}
TacitSafeGEMMCLIP:
  output 0: {type: CLIP, name: CLIP}
  FUNCTION: {name: protect}
TacitSafeGEMMVAE inputs:
  vae:
    position: 0
    type: VAE
    required: true
    layout: []
  route:
    position: 1
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch, padded]
    default: auto
    layout: []
TacitSafeGEMMVAE function:
  vae: {required: true}
  route: {default: auto}
TacitSafeGEMMVAE:
  output 0: {type: VAE, name: VAE}
  FUNCTION: {name: protect}
TacitConv3d inputs:
  x:
    position: 0
    type: TENSOR
    required: true
    layout: []
  weight:
    position: 1
    type: TENSOR
    required: true
    layout: []
  bias:
    position: 2
    type: TENSOR
    layout: []
  stride:
    position: 3
    type: STRING
    default: '1'
    layout: []
  padding:
    position: 4
    type: STRING
    default: '0'
    layout: []
  dilation:
    position: 5
    type: STRING
    default: '1'
    layout: []
  groups:
    position: 6
    type: INT
    default: 1
    min: 1
    max: 1048576
    layout: []
  padding_mode:
    position: 7
    type: COMBO
    choices: [zeros, replicate, reflect]
    default: zeros
    layout: []
  route:
    position: 8
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch]
    default: auto
    layout: []
TacitConv3d function:
  x: {required: true}
  weight: {required: true}
  bias: {default: null}
  stride: {default: '1'}
  padding: {default: '0'}
  dilation: {default: '1'}
  groups: {default: 1}
  padding_mode: {default: zeros}
  route: {default: auto}
TacitConv3d:
  output 0: {type: TENSOR, name: tensor}
  output 1: {type: STRING, name: report}
  FUNCTION: {name: convolve}
TacitMatmul inputs:
  a:
    position: 0
    type: TENSOR
    required: true
    layout: []
  b:
    position: 1
    type: TENSOR
    required: true
    layout: []
  bias:
    position: 2
    type: TENSOR
    layout: []
  transpose_b:
    position: 3
    type: BOOLEAN
    default: false
    layout: []
  route:
    position: 4
    type: COMBO
    choices: [auto, sm90, sm80, sm75, simt, torch, padded]
    default: auto
    layout: []
TacitMatmul function:
  a: {required: true}
  b: {required: true}
  bias: {default: null}
  transpose_b: {default: false}
  route: {default: auto}
TacitMatmul:
  output 0: {type: TENSOR, name: tensor}
  output 1: {type: STRING, name: report}
  FUNCTION: {name: multiply}
TacitRandomTensor inputs:
  shape:
    position: 0
    type: STRING
    required: true
    default: 1,16,8,32,32
    layout: []
  seed:
    position: 1
    type: INT
    default: 0
    min: 0
    max: 18446744073709551615
    layout: [control_after_generate]
  dtype:
    position: 2
    type: COMBO
    choices: [bf16, fp16, fp32]
    default: fp16
    layout: []
  scale:
    position: 3
    type: FLOAT
    default: 1.0
    min: 0.0
    max: 1000.0
    layout: []
TacitRandomTensor function:
  shape: {required: true}
  seed: {default: 0}
  dtype: {default: fp16}
  scale: {default: 1.0}
TacitRandomTensor:
  output 0: {type: TENSOR, name: tensor}
  output 1: {type: STRING, name: report}
  FUNCTION: {name: generate}
TacitLoadTensor inputs:
  file:
    position: 0
    type: COMBO
    required: true
    choices: []
    layout: []
  key:
    position: 1
    type: STRING
    default: ''
    layout: []
TacitLoadTensor function:
  file: {required: true}
  key: {default: ''}
TacitLoadTensor:
  output 0: {type: TENSOR, name: tensor}
  output 1: {type: STRING, name: report}
  FUNCTION: {name: load}
TacitDoctor inputs: {}
TacitDoctor function: {}
TacitDoctor:
  output 0: {type: STRING, name: report}
  FUNCTION: {name: examine}
  OUTPUT_NODE: {}
