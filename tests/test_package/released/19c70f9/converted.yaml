api/decode_latent.json:
  '1':
    class_type: LoadLatent
    inputs: {latent: demo.latent}
    _meta: {title: Load Latent}
  '2':
    class_type: VAELoader
    inputs: {vae_name: demo_vae.safetensors}
    _meta: {title: Load VAE}
  '3':
    class_type: TacitDecodeToVideo
    inputs:
      fps: 16
      filename_prefix: video/Tacit
      format: mp4
      route: auto
      vram_budget: 0
      decoder_seed: 0
      algorithm: direct
      samples: ['1', 0]
      vae: ['2', 0]
    _meta: {title: VAE Decode to Video File}
conv3d.json:
  '1':
    class_type: TacitRandomTensor
    inputs: {shape: '1,96,5,60,104', seed: 1, dtype: fp16, scale: 1}
    _meta: {title: Input}
  '2':
    class_type: TacitRandomTensor
    inputs: {shape: '96,96,3,3,3', seed: 2, dtype: fp16, scale: 0.02}
    _meta: {title: Weight}
  '3':
    class_type: TacitConv3d
    inputs:
      stride: '1'
      padding: causal
      dilation: '1'
      groups: 1
      padding_mode: zeros
      route: auto
      x: ['1', 0]
      weight: ['2', 0]
    _meta: {title: Conv3D (Implicit GEMM)}
  '4':
    class_type: PreviewAny
    inputs:
      source: ['3', 1]
    _meta: {title: Preview as Text}
decode_latent.json:
  '1':
    class_type: LoadLatent
    inputs: {latent: demo.latent}
    _meta: {title: Load Latent}
  '2':
    class_type: VAELoader
    inputs: {vae_name: demo_vae.safetensors}
    _meta: {title: Load VAE}
  '3':
    class_type: TacitDecodeToVideo
    inputs:
      fps: 16
      filename_prefix: video/Tacit
      format: mp4
      route: auto
      vram_budget: 0
      decoder_seed: 0
      algorithm: direct
      samples: ['1', 0]
      vae: ['2', 0]
    _meta: {title: VAE Decode to Video File}
doctor.json:
  '1':
    class_type: TacitDoctor
    inputs: {}
    _meta: {title: Tacit Doctor}
  '2':
    class_type: PreviewAny
    inputs:
      source: ['1', 0]
    _meta: {title: Preview as Text}
picture.png:
  latent:
    class_type: LoadLatent
    inputs: {latent: demo.latent}
  vae:
    class_type: VAELoader
    inputs: {vae_name: demo_vae.safetensors}
  tacit:
    class_type: TacitVAEDecode
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
  stock:
    class_type: VAEDecode
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
  pictures:
    class_type: SaveImage
    inputs:
      images: [tacit, 0]
      filename_prefix: ComfyUI
  animation:
    class_type: SaveAnimatedWEBP
    inputs:
      images: [stock, 0]
      method: default
      filename_prefix: ComfyUI
      fps: 6
      lossless: true
      quality: 80
picture.yaml:
  latent:
    class_type: LoadLatent
    inputs: {latent: demo.latent}
  vae:
    class_type: VAELoader
    inputs: {vae_name: demo_vae.safetensors}
  tacit:
    class_type: TacitVAEDecode
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
  stock:
    class_type: VAEDecode
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
  pictures:
    class_type: SaveImage
    inputs:
      images: [tacit, 0]
      filename_prefix: ComfyUI
  animation:
    class_type: SaveAnimatedWEBP
    inputs:
      images: [stock, 0]
      method: default
      filename_prefix: ComfyUI
      fps: 6.0
      lossless: true
      quality: 80
unaligned_matmul.json:
  '1':
    class_type: TacitRandomTensor
    inputs: {shape: '4096,511', seed: 1, dtype: fp16, scale: 1}
    _meta: {title: A}
  '2':
    class_type: TacitRandomTensor
    inputs: {shape: '511,1023', seed: 2, dtype: fp16, scale: 0.04}
    _meta: {title: B}
  '3':
    class_type: TacitMatmul
    inputs:
      transpose_b: false
      route: auto
      a: ['1', 0]
      b: ['2', 0]
    _meta: {title: Matmul (Safe GEMM)}
  '4':
    class_type: PreviewAny
    inputs:
      source: ['3', 1]
    _meta: {title: Preview as Text}
yaml/conv3d.yaml:
  x:
    class_type: TacitRandomTensor
    inputs: {shape: 1x96x5x60x104, seed: 1}
  weight:
    class_type: TacitRandomTensor
    inputs: {shape: 96x96x3x3x3, seed: 2, scale: 0.02}
  conv:
    class_type: TacitConv3d
    inputs:
      x: [x, 0]
      weight: [weight, 0]
      padding: causal
  shown:
    class_type: PreviewAny
    inputs:
      source: [conv, 1]
yaml/decode_latent.yaml:
  latent:
    class_type: LoadLatent
    inputs: {latent: demo.latent}
  vae:
    class_type: VAELoader
    inputs: {vae_name: demo_vae.safetensors}
  video:
    class_type: TacitDecodeToVideo
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
      fps: 16
      filename_prefix: video/Tacit
