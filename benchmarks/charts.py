"""`python -m comfyui_tacit.benchmarks.charts`."""

from .harness.charts import main

if __name__ == "__main__":
    main()
