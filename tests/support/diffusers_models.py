"""diffusers' own classes, narrow and seeded."""

import diffusers
import torch

from support.models import seeded_like

_LTX = {"block_out_channels": (8, 16, 16, 16), "layers_per_block": (1, 1, 1, 1, 1)}
_LTX_DECODER = {"decoder_block_out_channels": (8, 16, 32), "decoder_layers_per_block": (1, 1, 1, 2)}
_SPLITS = ("spatial", "temporal", "spatiotemporal", "spatiotemporal")
_KL = {
    "block_out_channels": (32, 32, 64, 64), "layers_per_block": 2,
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4,
}  # fmt: skip
VAES = {
    "SD 1.5": ("AutoencoderKL", _KL),
    "Flux 1": ("AutoencoderKL", _KL | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}),
    "Flux 2": ("AutoencoderKLFlux2", _KL),
    "Qwen-Image 2.1": ("AutoencoderKLQwenImage21", {"base_dim": 8, "decoder_base_dim": 8}),
    "Wan 2.1": ("AutoencoderKLWan", {"base_dim": 8}),
    "Wan 2.2": (
        "AutoencoderKLWan",
        {"base_dim": 8, "z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
    ),
    "Qwen-Image": ("AutoencoderKLQwenImage", {"base_dim": 8}),
    "LTX 0.9.0": (
        "AutoencoderKLLTXVideo",
        _LTX | {"decoder_block_out_channels": (8, 16, 32, 32), "decoder_layers_per_block": (1, 1, 1, 1, 2)},
    ),
    "LTX 0.9.5": (
        "AutoencoderKLLTXVideo",
        _LTX | _LTX_DECODER | {
            "block_out_channels": (8, 16, 32, 64, 64), "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
            "downsample_type": _SPLITS, "spatio_temporal_scaling": (True,) * 4, "timestep_conditioning": True,
            "decoder_spatio_temporal_scaling": (True,) * 3, "upsample_residual": (True,) * 3,
            "upsample_factor": (2, 2, 2),
        },
    ),
    "LTX 2": (
        "AutoencoderKLLTX2Video", _LTX | _LTX_DECODER | {"block_out_channels": (128,) * 4, "decoder_causal": False}
    ),
}  # fmt: skip


def seeded(module):
    weights = seeded_like(module)
    scales = {key: torch.tensor(1000.0) for key in weights if key.endswith("timestep_scale_multiplier")}
    module.load_state_dict(weights | scales)
    return module.eval()


def seeded_vae(name="Wan 2.1", **changes):
    kind, config = VAES[name]
    return seeded(getattr(diffusers, kind)(**config | changes))


def wan_pipeline(vae):
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=12, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, vae, scheduler, transformer=seeded(transformer))
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def video_from(pipeline):
    text = torch.randn(1, 4, 8, generator=torch.Generator().manual_seed(1)).to(pipeline._execution_device)
    options = {"height": 16, "width": 32, "num_frames": 9, "num_inference_steps": 2, "guidance_scale": 1}
    return pipeline(prompt_embeds=text, generator=torch.Generator().manual_seed(0), output_type="pt", **options).frames
