"""Scripts for `Browser.draw`: graphs with what makes the UI format hard to convert."""

_DECODE = """
const latent = add("LoadLatent", [0, 0], {latent: "demo.latent"});
const vae = add("VAELoader", [0, 0], {vae_name: "demo_vae.safetensors"});
const decode = add("TacitVAEDecode", [0, 0], {route: "torch"});
const save = add("SaveImage", [0, 0], {filename_prefix: "frames/a"});
link(latent, 0, decode, "samples"); link(vae, 0, decode, "vae"); link(decode, 0, save, "images");
"""
_CONVOLVE = """
const x = add("TacitRandomTensor", [0, 0], {shape: "1,4,3,8,8", seed: 7, dtype: "fp32", scale: 0.5});
const weight = add("TacitRandomTensor", [0, 0], {shape: "4,4,3,3,3", seed: 8, dtype: "fp32"});
const first = add("TacitConv3d", [0, 0], {padding: "same"});
const second = add("TacitConv3d", [0, 0], {padding: "causal", padding_mode: "replicate"});
const shown = add("PreviewAny");
link(x, 0, first, "x"); link(weight, 0, first, "weight"); link(first, 0, second, "x");
link(weight, 0, second, "weight"); link(second, 1, shown, "source");
"""
# Gives a subgraph a widget of its own for that of a node inside.
_PROMOTE = """
const promote = (outer, type, name) => {
    const inner = outer.subgraph.nodes.find(node => node.type === type);
    const slot = inner.inputs.find(input => input.name === name);
    outer.subgraph.addInput(name, slot.type).connect(slot, inner);
};
const set = (node, name, value) => { node.widgets.find(w => w.name === name).value = value };
"""

BUILT_IN = {
    "bypass and mute": _DECODE
    + _CONVOLVE
    + """
    const faster = add("TacitAccelerateVAE");
    link(vae, 0, faster, "vae"); link(faster, 0, decode, "vae");
    const bias = add("TacitRandomTensor"), webp = add("SaveAnimatedWEBP");
    link(bias, 0, second, "bias"); link(decode, 0, webp, "images");
    faster.mode = first.mode = 4;
    bias.mode = webp.mode = 2;
    add("Note"); add("MarkdownNote");
    """,
    "reroutes and primitives": _DECODE
    + _CONVOLVE
    + """
    const near = add("Reroute"), far = add("Reroute"), seed = add("PrimitiveNode"), name = add("PrimitiveNode");
    link(vae, 0, near, 0); link(near, 0, far, 0); link(far, 0, decode, "vae");
    graph.createReroute([5, 5], graph.links.get(save.inputs[0].link));
    link(seed, 0, x, "seed"); link(seed, 0, weight, "seed"); link(name, 0, save, "filename_prefix");
    seed.widgets[0].value = 99;
    name.widgets[0].value = "%TacitVAEDecode.route%-%width%";
    """,
    "nested subgraphs": _CONVOLVE
    + _PROMOTE
    + """
    const inner = pack(first);
    promote(inner, "TacitConv3d", "padding"); promote(inner, "TacitConv3d", "stride");
    set(inner, "stride", "1,2,2");
    const outer = pack(inner, second, weight);
    promote(outer, inner.type, "padding");
    set(outer, "padding", "1");
    const again = outer.clone(), last = add("PreviewAny");
    graph.add(again);
    link(x, 0, again, 0); link(again, 0, last, "source");
    set(again, "padding", "2");
    """,
    "bypassed subgraph": _DECODE
    + """
    const faster = add("TacitAccelerateVAE");
    link(vae, 0, faster, "vae"); link(faster, 0, decode, "vae");
    pack(faster).mode = 4;
    pack(save);
    """,
}

NEED_COMFYUI = {
    "stock widgets": r"""
    const model = add("CheckpointLoaderSimple", [0, 0], {ckpt_name: "a.safetensors"});
    const lora = add("LoraLoader", [0, 0], {lora_name: "b.safetensors"});
    const text = add("CLIPTextEncode", [0, 0], {text: "a {red|red} fox /* no */ \\{x\\} // gone\nrunning"});
    const sampler = add("KSamplerAdvanced", [0, 0], {noise_seed: 5, steps: 7, cfg: 2.5});
    const picture = add("LoadImage", [0, 0], {image: "c.png"}), batch = add("BatchImagesNode");
    const video = add("CreateVideo"), save = add("SaveVideo", [0, 0], {codec: "h264", "codec.encoding": "re-encode"});
    save.widgets.find(w => w.name === "filename_prefix").value = "%date:yyyy%/%KSamplerAdvanced.steps%";
    link(model, 0, lora, "model"); link(model, 1, lora, "clip"); link(lora, 1, text, "clip");
    link(lora, 0, sampler, "model"); link(text, 0, sampler, "positive");
    link(picture, 0, batch, 0); link(batch, 0, video, "images"); link(video, 0, save, "video");
    lora.mode = 4;
    """,
}
