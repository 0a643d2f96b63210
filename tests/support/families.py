"""Limits and edits for the tiny checkpoint of each family."""

from safetensors.numpy import load_file, save_file

LIMIT = 0.002  # float16 KV accounts for half of it


def edit_tensors(folder, edit):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return folder
