import { app } from "../../scripts/app.js";

// ComfyUI saves the setting, and comfyui/switch/install.py reads it as each prompt starts.
app.registerExtension({
    name: "Tacit.Settings",
    settings: [
        {
            id: "Tacit.Accelerate",
            category: ["Tacit", "VAE", "Accelerate"],
            name: "Accelerate every VAE",
            tooltip:
                "Decodes and encodes through Tacit in every graph, with no node added. It applies from the next run. " +
                "If ComfyUI was started with TACIT_ACCELERATE=1, it is on whatever is set here.",
            type: "boolean",
            defaultValue: false,
        },
    ],
});
