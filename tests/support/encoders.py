"""The tiny embedders, rerankers and classifiers that `reference/make_encoders.py` wrote, and their texts."""

import json
import shutil
from pathlib import Path

import numpy as np

WRITTEN = Path(__file__).parents[1] / "reference/encoders"
ENCODERS = sorted(path.name for path in WRITTEN.glob("*"))
QUERY = "is it wet?"
_LONG = (
    "the ferry left before dawn, and the quay was soon empty. a boy swept up the straw, six gulls picked over the nets,"
    " and the baker lit her oven. by eight a thin rain had set in, so the market moved under the arches, where it"
    " stayed until the evening boat came back."
)
TEXTS = ["yes, very.", _LONG, "a", "dry as dust, with no rain since june."]  # The second spans two KV splits.


def outputs_of(name):
    """By float32 sentence-transformers, or by transformers' pipeline for a classifier."""
    return json.loads((WRITTEN / name / "outputs.json").read_text())


def answers(llm, call, texts=TEXTS):
    """Makes the call that a key of `outputs_of` names."""
    if call == "score":
        return np.array([own.outputs.score for own in llm.score(QUERY, texts)])
    options = {"prompt_name": "query"} if call == "embed as query" else {}
    return np.array([own.outputs.data for own in getattr(llm, call.split()[0])(texts, **options)])


def write_encoder(name, folder, file="config.json", without=(), **changes):
    """The JSON object in `file` loses the fields in `without`, and takes the `changes`."""
    shutil.copytree(WRITTEN / name, folder, dirs_exist_ok=True)
    kept = {field: value for field, value in json.loads((folder / file).read_text()).items() if field not in without}
    (folder / file).write_text(json.dumps(kept | changes))
    return folder
