// Has the server provide the demo's two files before a graph that names its VAE is opened.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const VAE = "demo_vae.safetensors";
const LATENT = "demo.latent";

const namesTheVae = (node) => node.type === "VAELoader" && node.widgets_values?.[0] === VAE;
const offers = (type, input, name) =>
  LiteGraph.registered_node_types[type]?.nodeData?.input?.required?.[input]?.[0]?.includes(name);

app.registerExtension({
  name: "Tacit.DemoFiles",
  async beforeConfigureGraph(graph) {
    if (!graph.nodes?.some(namesTheVae)) return;
    if (offers("VAELoader", "vae_name", VAE) && offers("LoadLatent", "latent", LATENT)) return;
    await api.fetchApi("/tacit/demo_files", { method: "POST" });
    await app.refreshComboInNodes();
  },
});
