"""The kind, format version and file names of a saved run."""

RUN_KIND = "run"
FORMAT_VERSION = 3
RUN_FILE_NAMES = (
    *("run.json", "manifest.json", "evaluation.json", "model.safetensors", "reference.safetensors"),
    *("model-timing.npz", "reference-timing.npz", "profiles.npz", "landmarks.npz", "sizes.npz", "attributes.npz"),
)
