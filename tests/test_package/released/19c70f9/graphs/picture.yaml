tacit_workflow: 1
nodes:
  latent: {class_type: LoadLatent, inputs: {latent: demo.latent}}
  vae: {class_type: VAELoader, inputs: {vae_name: demo_vae.safetensors}}
  tacit: {class_type: TacitVAEDecode, inputs: {samples: [latent, LATENT], vae: [vae, VAE]}}
  stock: {class_type: VAEDecode, inputs: {samples: [latent, 0], vae: [vae, 0]}}
  pictures: {class_type: SaveImage, inputs: {images: [tacit, IMAGE]}}
  animation: {class_type: SaveAnimatedWEBP, inputs: {images: [stock, 0], method: default}}
