# Decodes a saved latent into a video file. It needs no ComfyUI. From this folder, the demo and then a clip of your own:
#   tacit run decode_latent.yaml --input-dir .. --models-dir ..
#   tacit run decode_latent.yaml --set latent.latent=my.latent --set vae.vae_name=wan_2.1_vae.safetensors
tacit_workflow: 1
nodes:
  latent:
    class_type: LoadLatent
    inputs:
      latent: demo.latent
  vae:
    class_type: VAELoader
    inputs:
      vae_name: demo_vae.safetensors
  video:
    class_type: TacitDecodeToVideo
    inputs:
      samples: [latent, 0]
      vae: [vae, 0]
      fps: 16
      filename_prefix: video/Tacit
